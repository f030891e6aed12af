//go:build linux

package network

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nkeys"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/pki"
)

type keyPair struct {
	nkeys.KeyPair
	public, seed string
}

func (m *machine) newKey(create func() (nkeys.KeyPair, error)) keyPair {
	pair, err := create()
	m.Must(err)
	public, errPublic := pair.PublicKey()
	seed, errSeed := pair.Seed()
	m.Must(errors.Join(errPublic, errSeed))
	return keyPair{pair, public, string(seed)}
}

func (m *machine) sign(claims jwt.Claims, by keyPair) string {
	text, err := claims.Encode(by)
	m.Must(err)
	return text
}

const foreignConfig = `
server_name: %[1]q
listen: "%[1]s` + clientPort + `"
tls {cert_file: "%[2]s/server.pem", key_file: "%[2]s/server.key", timeout: 10}
authorization {timeout: 10}
operator: %[3]q
resolver {type: full, dir: "%[2]s/accounts-%[1]s"}
resolver_preload {%[4]s: %[5]q}
jetstream {store_dir: "%[2]s/store-%[1]s", max_file_store: 4GB}
`

// runForeignBus runs NATS servers of someone else's, and leaves the files that their admin would hand over in the
// machine's directory.
func (m *machine) runForeignBus(count int) (addresses []string) {
	operator, signer := m.newKey(nkeys.CreateOperator), m.newKey(nkeys.CreateOperator)
	system, user := m.newKey(nkeys.CreateAccount), m.newKey(nkeys.CreateUser)
	claims := jwt.NewOperatorClaims(operator.public)
	claims.SystemAccount = system.public
	claims.SigningKeys.Add(signer.public)
	creds, err := jwt.FormatUserConfig(m.sign(jwt.NewUserClaims(user.public), system), []byte(user.seed))
	m.Must(err)
	m.Write("system.creds", string(creds))
	m.Write("operator.nk", signer.seed)

	var hosts, routes []string
	for i := range count {
		hosts = append(hosts, newHost())
		addresses, routes = append(addresses, hosts[i]+clientPort), append(routes, `"nats-route://`+hosts[i]+peerPort+`"`)
	}
	ca, errCA := pki.OpenCA(m.Path("ca.key"), m.Path("ca.pem"))
	key, errKey := pki.Key(m.Path("server.key"))
	m.Must(errors.Join(errCA, errKey))
	request, err := pki.Request(key, hosts)
	m.Must(err)
	certificate, err := ca.Sign(request, pki.Servers{})
	m.Must(err)
	m.Write("server.pem", string(certificate.GetChain()))

	for _, host := range hosts {
		config := fmt.Sprintf(foreignConfig, host, m.Dir, m.sign(claims, operator), system.public,
			m.sign(jwt.NewAccountClaims(system.public), operator))
		if count > 1 {
			config += fmt.Sprintf("cluster {name: theirs, listen: %q, routes: [%s]}\n", host+peerPort, strings.Join(routes, ","))
		}
		opts, err := server.ProcessConfigFile(m.Write(host+".conf", config))
		m.Must(err)
		opts.NoSigs = true
		s, err := server.NewServer(opts)
		m.Must(err)
		s.Start()
		m.t.Cleanup(func() { s.Shutdown(); s.WaitForShutdown() })
		m.Await("a server to listen", func() bool { return s.Addr() != nil })
	}
	return addresses
}

func TestExistingBus(t *testing.T) {
	t.Parallel()
	for servers, stores := range map[int]string{1: "each on 1 server", 3: "each on 3 servers"} {
		t.Run(fmt.Sprint(servers), func(t *testing.T) {
			t.Parallel()
			theirs, admin := newMachine(t), newMachine(t)
			command := words("serve", "bus", "--existing", strings.Join(theirs.runForeignBus(servers), ","), "--store", "1GiB",
				"--operator-key", theirs.Path("operator.nk"), "--system-creds", theirs.Path("system.creds"))
			admin.says(1, command, "--ca")
			command = append(command, "--ca", theirs.Path("ca.pem"))
			stranger := theirs.Write("stranger.nk", theirs.newKey(nkeys.CreateOperator).seed)
			admin.says(1, slices.Concat(command, words("--operator-key", stranger)), "--operator-key")

			bus := admin.serve(command...)
			admin.serve("serve", "leader")
			admin.serve("serve", "metrics")
			admin.run(append(words("settings", "set"), harness.Calm...)...)
			_, agent := admin.addMember("m2")
			admin.startCounter("m2")
			admin.addMember("m1")
			admin.run("move", "counter", "m1")
			admin.checkResumed("m1")
			admin.Await("its output", func() bool {
				return strings.Contains(admin.run("logs", "counter"), "started counter m1")
			})
			admin.Await("healthy stores", func() bool { return strings.Contains(admin.run("doctor"), stores) })

			bus.End(syscall.SIGTERM)
			admin.serve("serve", "bus")
			admin.run("revoke", "m2")
			admin.awaitOutput(agent, "revoked")
		})
	}
}
