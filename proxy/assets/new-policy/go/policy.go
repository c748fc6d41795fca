package main

import (
	"policy/namegate"
)

// Its fields are the policy's `settings`. A key that is not here rejects the apply.
type myPolicy struct {
	Blocked []string `json:"blocked"`
}

func init() {
	namegate.Export(func(policy myPolicy) (namegate.Policy, error) {
		for i, zone := range policy.Blocked {
			name, err := namegate.ParseName(zone)
			if err != nil {
				return nil, err
			}
			policy.Blocked[i] = name
		}
		return policy, nil
	})
}

func (policy myPolicy) OnQuery(query namegate.Query) namegate.Verdict {
	for _, zone := range policy.Blocked {
		if namegate.IsWithin(query.Name, zone) {
			namegate.Log("blocked " + query.Name + " for " + namegate.Tenant())
			return namegate.Refuse(namegate.NXDomain, "blocked here")
		}
	}
	return namegate.Pass()
}

// Go wants one, but it is never run.
func main() {}
