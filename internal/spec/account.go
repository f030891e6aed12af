package spec

import (
	"go.yaml.in/yaml/v4"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (r *reader) account(v value, def *Definition) {
	a := &pb.Account{}
	def.Account = a
	r.read(v, "", keys{
		"kind":        func(value) {},
		"name":        scalar(r, &a.Name, word),
		"parent":      scalar(r, &a.Parent, word),
		"shares":      pointer(r, &a.Shares, Whole),
		"users":       func(v value) { a.Users = r.accountUsers(v) },
		"limits":      func(v value) { a.Limits = r.limits(v) },
		"user_limits": func(v value) { a.UserLimits = r.limits(v) },
		"urgent":      scalar(r, &a.Urgent, truth),
	})
}

// accountUsers are a list of names, or a map from name to shares.
func (r *reader) accountUsers(v value) (users []*pb.AccountUser) {
	if !v.is(yaml.MappingNode) {
		for _, name := range r.texts(v) {
			users = append(users, &pb.AccountUser{Name: name})
		}
		return users
	}
	for _, p := range r.pairs(v, "{ann: 2, bob: 1}", 0) {
		user := &pb.AccountUser{Name: p.name}
		if users = append(users, user); !p.value.absent() {
			pointer(r, &user.Shares, Whole)(p.value)
		}
	}
	return users
}

func (r *reader) limits(v value) *pb.Limits {
	l := &pb.Limits{}
	cpu := scalar(r, &l.CpuMillis, Cores)
	r.read(v, "{tasks: 100, cpu: 64, gpus: 8}",
		keys{"tasks": scalar(r, &l.Tasks, Whole), "cpu": cpu, "cores": cpu, "gpus": scalar(r, &l.Gpus, Whole)})
	return l
}
