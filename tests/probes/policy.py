"""Uses WASI and each kind of value in the contract. The name's first label says which."""

import gc
import os
import random
import time

from wit_world import exports
from wit_world.exports import query_hook, response_hook
from wit_world.imports import host
from wit_world.imports.types import Query, Response


class QueryHook(exports.QueryHook):
    def configure(self, settings: str) -> list[str]:
        QueryHook.pattern = host.compile_pattern("^contract")
        return ["other"]

    def on_query(self, query: Query) -> query_hook.Verdict:
        match query.name.split(".")[0]:
            case "pool":
                return query_hook.Verdict_Pool("other")
            case "panic":
                raise ValueError("asked to")
            case "garbage":
                gc.collect()
            case "wasi":
                is_random = random.random() != random.random() and os.urandom(8) != os.urandom(8)
                print("printed", str(time.time() > 1.6e9).lower(), str(is_random).lower())
            case "outside":
                host.log(f"outside {len(os.environ)} {str(not os.path.exists('.')).lower()}")
            case "contract":
                host.set_tag("plan", "free")
                host.block("key", 60000, "flood")
                first, second = (
                    host.matches_pattern(self.pattern, it) for it in (query.name, "other")
                )
                host.log(f"{host.tag('plan')} {host.block_reason('key')} {first} {second}".lower())
            case "ask":
                if reply := host.ask("target.test", query.qtype, "other"):
                    reply.records[0].name = query.name
                    return query_hook.Verdict_Answer(reply)
        return query_hook.Verdict_Pass()


class ResponseHook(exports.ResponseHook):
    def wanted(self) -> response_hook.Interests:
        return response_hook.Interests(False, [1], [])

    def on_response(self, query: Query, response: Response) -> response_hook.ResponseVerdict:
        if query.name != "ttl.test":
            return response_hook.ResponseVerdict_Keep()
        for record in response.records:
            record.ttl = 30
        return response_hook.ResponseVerdict_Replace(response)


gc.freeze()
