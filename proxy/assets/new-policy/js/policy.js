import { log, parseName, tenant } from "namegate:policy/host@1.1.0";

const NXDOMAIN = 3;

/** @type {string[]} */
let blocked = [];

/** @type {typeof import("namegate:policy/query-hook@1.1.0")} */
export const queryHook = {
  // Throwing a string, "CAUSE; FIX", rejects the apply.
  configure(json) {
    const { blocked: zones = [], ...others } = JSON.parse(json);
    const [unknown] = Object.keys(others);
    if (unknown !== undefined) {
      throw `unknown key "${unknown}"; the only key is "blocked"`;
    }
    if (!Array.isArray(zones) || zones.some((zone) => typeof zone !== "string")) {
      throw '"blocked" is not an array of names; write it like ["ads.example"]';
    }
    blocked = zones.map((zone) => parseName(zone));
    return []; // the pools that the settings name
  },

  onQuery({ name }) {
    if (blocked.some((zone) => name === zone || name.endsWith(`.${zone}`))) {
      log(`blocked ${name} for ${tenant()}`);
      return { tag: "refuse", val: { rcode: NXDOMAIN, reason: "blocked here" } };
    }
    return { tag: "pass" };
  },
};
