import gc
import json

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports.query_hook import Verdict, Verdict_Pass, Verdict_Refuse
from wit_world.imports import host
from wit_world.imports.types import Query, Refusal

NXDOMAIN = 3

blocked: list[str] = []


class QueryHook(exports.QueryHook):
    def configure(self, settings: str) -> list[str]:
        """Raising Err("CAUSE; FIX") rejects the apply."""
        keys = json.loads(settings)
        zones = keys.pop("blocked", [])
        if keys:
            raise Err(f'unknown key "{min(keys)}"; the only key is "blocked"')
        if not isinstance(zones, list) or not all(isinstance(zone, str) for zone in zones):
            raise Err('"blocked" is not an array of names; write it like ["ads.example"]')
        blocked[:] = [host.parse_name(zone) for zone in zones]
        return []  # the pools that the settings name

    def on_query(self, query: Query) -> Verdict:
        name = query.name
        if any(name == zone or name.endswith(f".{zone}") for zone in blocked):
            host.log(f"blocked {name} for {host.tenant()}")
            return Verdict_Refuse(Refusal(NXDOMAIN, "blocked here"))
        return Verdict_Pass()


# The garbage collector runs inside a call, so spare it all that was made up to here.
gc.freeze()
