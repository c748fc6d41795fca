local databases = { ["127.0.1.1"] = "10.1.0.5", ["127.0.1.2"] = "10.2.0.5" }

function preresolve(query)
  local address = databases[query.localaddr:toString()]
  if not (address and query.qtype == pdns.A and query.qname:equal("db.internal")) then
    return false
  end
  query:addAnswer(pdns.A, address, 60)
  return true
end
