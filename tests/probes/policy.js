// Uses WASI and each kind of value in the contract. The name's first label says which.
import {
  ask, block, blockReason, compilePattern, log, matchesPattern, setTag, tag,
} from "namegate:policy/host@1.1.0";

let pattern;

export const queryHook = {
  configure() {
    pattern = compilePattern("^contract");
    return ["other"];
  },

  onQuery({ name, qtype }) {
    switch (name.split(".")[0]) {
      case "pool":
        return { tag: "pool", val: "other" };
      case "panic":
        throw new Error("asked to");
      case "wasi":
        log(`printed ${Date.now() > 1.6e12} ${Math.random() - Math.random() !== 0}`);
        break;
      case "contract":
        setTag("plan", "free");
        block("key", 60000, "flood");
        log(`${tag("plan")} ${blockReason("key")} ${matchesPattern(pattern, name)} ${matchesPattern(pattern, "other")}`);
        break;
      case "ask": {
        const reply = ask("target.test", qtype, "other");
        if (reply) {
          reply.records[0].name = name;
          return { tag: "answer", val: reply };
        }
      }
    }
    return { tag: "pass" };
  },
};

export const responseHook = {
  wanted: () => ({ always: false, rtypes: [1], rcodes: [] }),

  onResponse({ name }, response) {
    if (name !== "ttl.test") {
      return { tag: "keep" };
    }
    for (const record of response.records) {
      record.ttl = 30;
    }
    return { tag: "replace", val: response };
  },
};
