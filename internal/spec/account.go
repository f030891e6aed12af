package spec

import (
	"go.yaml.in/yaml/v4"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (r *reader) accountKeys(def *Definition) table {
	a := &pb.Account{}
	def.Account = a
	return table{
		{"name", aText, scalar(r, &a.Name, word), "The account's name."},
		{"parent", aText, scalar(r, &a.Parent, word), "The account above it, by default the root."},
		{"shares", aCount, pointer(r, &a.Shares, Whole), "Its weight among its siblings, by default 1."},
		{"users", either(mapOf(typed("integer", "null")), someTexts), func(v value) { a.Users = r.accountUsers(v) },
			"Its users, as a list, or with their shares as in `{ann: 2, bob: 1}`."},
		r.limits("limits", &a.Limits, "Limits for it and all beneath it together. Programs do not count."),
		r.limits("user_limits", &a.UserLimits, "Limits for each of its own users."),
		{"urgent", aTruth, scalar(r, &a.Urgent, truth),
			"Lets its users, and those beneath it, ask for a priority under 512."},
	}
}

func (r *reader) limits(name string, into **pb.Limits, about string) key {
	l := &pb.Limits{}
	return r.nest(name, "{tasks: 100, cpu: 64, gpus: 8}", table{
		{"tasks", aCount, scalar(r, &l.Tasks, Whole), "Subtasks that run at once."},
		{"cpu", aNumber, scalar(r, &l.CpuMillis, Cores), "Cores that are booked at once."},
		{"cores", aNumber, scalar(r, &l.CpuMillis, Cores), "The same as `cpu`."},
		{"gpus", aCount, scalar(r, &l.Gpus, Whole), "GPUs that are booked at once."},
	}, about).andThen(func() { *into = l })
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
