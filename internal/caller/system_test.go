package caller

import "testing"

func TestServicesAreToldFromPeople(t *testing.T) {
	const passwd = `root:x:0:0::/root:/bin/bash
grafana:x:998:998::/:/bin/sh
ann:x:1000:1000::/home/ann:/bin/bash
prometheus:x:1001:1001::/:/bin/false
nobody:x:65534:65534::/:/usr/sbin/nologin
`
	for uid, want := range map[int]bool{
		0: true, 998: true, 1001: true, 65534: true, 1000: false, 20000: false, 0x7000_0000: false,
	} {
		if got := isSystem(uid, "#UID_MIN 5\n", passwd); got != want {
			t.Errorf("uid %d: got %v", uid, got)
		}
	}
	if isSystem(600, "SYS_UID_MIN 900\nUID_MIN\t\t500\n", passwd) {
		t.Error("a person is taken for a service where people's uids begin at 500")
	}
}
