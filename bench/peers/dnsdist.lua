-- dnsdist for the benchmark, tuned for one core. The harness sets these variables:
--   PORT, TRANSPORT   where and how it listens
--   BACKEND           the backend's address
--   WORDS             any of: proxy (PROXY v2, over TCP unless with udp), udp, tenants, lua, cache
--   FILES             the directory of its certificate
local function has(word)
  return os.getenv("WORDS"):find(word) ~= nil
end
local address = "0.0.0.0:" .. os.getenv("PORT")
local transport = os.getenv("TRANSPORT")
local certificate, key = os.getenv("FILES") .. "/cert.pem", os.getenv("FILES") .. "/key.pem"

setSecurityPollSuffix("")
setACL({ "127.0.0.0/8" })
setRingBuffersOptions({ recordQueries = false, recordResponses = false })
setUDPMultipleMessagesVectorSize(64)
setUDPSocketBufferSizes(4194304, 4194304)
setMaxUDPOutstanding(65535)
setMaxTCPQueuedConnections(0)
setMaxCachedTCPConnectionsPerDownstream(1000)

if transport == "dot" or transport == "doh" then
  -- It insists on a plain listener, and would take port 53.
  setLocal("127.0.0.2:" .. (os.getenv("PORT") + 1))
end
if transport == "dot" then
  addTLSLocal(address, certificate, key, { maxInFlight = 1000 })
elseif transport == "doh" then
  addDOHLocal(address, certificate, key, "/dns-query")
else
  setLocal(address, { maxInFlight = 1000 })
end

newServer({
  address = os.getenv("BACKEND"),
  useProxyProtocol = has("proxy"),
  tcpOnly = has("proxy") and not has("udp"),
  pool = has("tenants") and "main" or "",
  maxInFlight = 1000,
}):setUp()

if has("cache") then
  getPool(""):setCache(newPacketCache(100000))
end

if has("tenants") then
  -- Its fastest way to do what namegate's rules do: one tree holds all 1,000 tenants' addresses.
  local tenants, zones = newNMG(), newSuffixMatchNode()
  for host = 1, 1000 do
    tenants:addMask(string.format("127.1.%d.%d", math.floor(host / 256), host % 256))
  end
  zones:add("bench.test")
  addAction(QTypeRule(DNSQType.ANY), RCodeAction(DNSRCode.REFUSED))
  addAction(AndRule({ NetmaskGroupRule(tenants, false), SuffixMatchNodeRule(zones) }), PoolAction("main"))
end

if has("lua") then
  -- The same two rules as namegate's policy, through the FFI and with no lock.
  addAction(AllRule(), LuaFFIPerThreadAction([[
    local ffi = require("ffi")
    local name, size = ffi.new("const char *[1]"), ffi.new("size_t[1]")
    return function(query)
      if ffi.C.dnsdist_ffi_dnsquestion_get_qtype(query) == 255 then
        return DNSAction.Refused
      end
      ffi.C.dnsdist_ffi_dnsquestion_get_qname_raw(query, name, size)
      local is_routed = ffi.string(name[0], size[0]):sub(-12) == "\5bench\4test\0"
      return is_routed and DNSAction.None or DNSAction.Refused
    end
  ]]))
end
