package busserver

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/pki"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The ports that an address without one stands for.
const (
	clientPort = "4222"
	peerPort   = "6222"
)

// A home's data is in one of two directories, since a server of a cluster cannot take over what it stored alone.
const (
	singleStore  = "single"
	clusterStore = "cluster"
)

const leastCertificate = 3 * time.Second

var hostShape = regexp.MustCompile(`^[A-Za-z0-9_]([A-Za-z0-9_.-]*[A-Za-z0-9])?$`)

func isHostName(text string) bool { return len(text) <= 253 && hostShape.MatchString(text) }

// Check says what is wrong with flags, each taken by itself.
func Check(r *pb.ServerRecord) error {
	for flag, address := range map[string]string{"--listen": r.GetListen(), "--peer-listen": r.GetPeerListen()} {
		if _, _, err := split(address); address != "" && err != nil {
			return fmt.Errorf("%s: %w", flag, err)
		}
	}
	for flag, addresses := range map[string][]string{
		"--advertise": r.GetAdvertise(), "--peers": r.GetPeers(), "--existing": r.GetExisting(),
	} {
		for _, address := range addresses {
			host, port, err := split(withPort(address, clientPort))
			if ip := net.ParseIP(host); err != nil || port == 0 || ip.IsUnspecified() || ip == nil && !isHostName(host) {
				return fmt.Errorf("%s: %.80q is not a HOST or HOST:PORT that others can dial; write one such as lab1.example.org",
					flag, address)
			}
		}
	}
	if lasts := r.GetCertificateLasts(); lasts != nil &&
		(lasts.AsDuration() < leastCertificate || lasts.AsDuration() > pki.Lasts) {
		return fmt.Errorf("--certificate-lasts is not from %s to %s",
			units.Duration(leastCertificate), units.Duration(pki.Lasts))
	}
	return nil
}

func split(address string) (host string, port int, err error) {
	host, portText, err := net.SplitHostPort(address)
	number, errPort := strconv.ParseUint(portText, 10, 16)
	if err != nil || errPort != nil {
		return "", 0, fmt.Errorf("%.80q is not HOST:PORT; write one such as 0.0.0.0:4222", address)
	}
	if host == "localhost" {
		host = "127.0.0.1"
	}
	return cmp.Or(host, "0.0.0.0"), int(number), nil
}

// withPort also takes a NATS URL.
func withPort(address, port string) string {
	address = strings.TrimPrefix(strings.TrimPrefix(address, "nats://"), "tls://")
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address
	}
	return net.JoinHostPort(strings.Trim(address, "[]"), port)
}

func withPorts(addresses []string, port string) []string {
	addresses = slices.Clone(addresses)
	for i, address := range addresses {
		addresses[i] = withPort(address, port)
	}
	return addresses
}

func loopback(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }

func recordFile(h home.Home) string { return filepath.Join(string(h), "server.json") }

// Merged returns a home's last record with the changes made, or says why the bus cannot run so.
func Merged(h home.Home, change *pb.ServerRecord, joined bool) (*pb.ServerRecord, error) {
	last := &pb.ServerRecord{}
	if err := home.ReadRecord(recordFile(h), last); err != nil {
		return nil, err
	}
	r := proto.CloneOf(last)
	// Where the bus was told to listen on loopback, a later --advertise means that it should no longer.
	if host, port, _ := split(last.GetListen()); len(change.GetAdvertise()) > 0 && loopback(host) &&
		!slices.Equal(change.GetAdvertise(), last.GetAdvertise()) {
		if r.Listen = ""; len(last.GetAdvertise()) > 0 {
			r.Listen = net.JoinHostPort("0.0.0.0", strconv.Itoa(port))
		}
	}
	if host, _, _ := split(change.GetListen()); loopback(host) {
		r.Advertise = nil
	}
	change.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		r.ProtoReflect().Set(field, value)
		return true
	})
	r.Format = home.Format
	existing, official := len(r.GetExisting()) > 0, r.GetConfigDir() != ""
	switch {
	case joined && (existing || official):
		return nil, errors.New("--existing and --config-dir are for the fleet's own home, and this one has joined")
	case joined && len(r.GetPeers()) == 0:
		return nil, errors.New("a server needs --peers with the hosts of the other two, as in --peers lab1,lab3")
	case len(r.GetPeers()) == 1:
		return nil, errors.New("--peers needs two other servers, since a pair could not carry on without either")
	case !joined && len(r.GetPeers()) > 0 && !existing && !official && last.GetFormat() == 0:
		return nil, errors.New("the other servers can enrol only with a fleet that is running; " +
			"start this one without --peers, " +
			"have each join with a token from `sublet invite server NAME`, then start it again with --peers")
	case existing && (r.GetOperatorKey() == "" || r.GetSystemCreds() == ""):
		return nil, errors.New("--existing needs --operator-key and --system-creds, " +
			"with which sublet adds its account to that cluster")
	case !existing && (r.GetOperatorKey() != "" || r.GetSystemCreds() != "" || r.GetCa() != ""):
		return nil, errors.New("--operator-key, --system-creds and --ca go with --existing")
	case official && !existing && (len(r.GetAdvertise()) == 0 || len(r.GetAdvertise()) == 2):
		return nil, errors.New("--config-dir needs --advertise with the host of each server, of which there may be one, " +
			"or three or more")
	case replicas(last) > 1 && replicas(r) == 1 || len(last.GetExisting()) == 0 && replicas(last) > 1 && existing:
		return nil, fmt.Errorf("this fleet's data is on three servers, and would be left behind; "+
			"start it with those again (see %s)", recordFile(h))
	}
	return r, nil
}

func replicas(r *pb.ServerRecord) int {
	switch {
	case len(r.GetExisting()) > 0:
		return 3
	case r.GetConfigDir() != "" && len(r.GetAdvertise()) >= 3, r.GetConfigDir() == "" && len(r.GetPeers()) > 0:
		return 3
	}
	return 1
}

func (s *site) storeDir() string {
	if replicas(s.record) > 1 {
		return s.Home.Store(clusterStore)
	}
	return s.Home.Store(singleStore)
}

func (s *site) remember() error { return Remember(s.Home, s.record) }

// Remember makes a record the one that the next run starts from.
func Remember(h home.Home, r *pb.ServerRecord) error { return home.WriteRecord(recordFile(h), r) }

// Single has a home run one embedded server from now on, where the first of its servers was.
func Single(h home.Home) error {
	r := &pb.ServerRecord{}
	if err := home.ReadRecord(recordFile(h), r); err != nil {
		return err
	}
	if len(r.GetExisting()) > 0 || r.GetConfigDir() != "" {
		r.Listen, r.Advertise = "", nil
	}
	return Remember(h, &pb.ServerRecord{
		Format: home.Format, Listen: r.GetListen(), Advertise: r.GetAdvertise(), CertificateLasts: r.GetCertificateLasts(),
	})
}

// ownHosts guesses how others reach a machine that listens on all its addresses.
func ownHosts() []string {
	var hosts []string
	interfaces, _ := net.Interfaces() // The host's name is then the only guess.
	for _, i := range interfaces {
		addresses, _ := i.Addrs()
		virtual := slices.ContainsFunc([]string{"docker", "br-", "virbr"},
			func(prefix string) bool { return strings.HasPrefix(i.Name, prefix) })
		for _, address := range addresses {
			if ip, ok := address.(*net.IPNet); ok && ip.IP.To4() != nil && ip.IP.IsGlobalUnicast() &&
				i.Flags&net.FlagUp != 0 && !virtual {
				hosts = append(hosts, ip.IP.String())
			}
		}
	}
	if len(hosts) > 0 {
		return hosts[:1]
	}
	if name, err := os.Hostname(); err == nil && isHostName(name) {
		return []string{name}
	}
	return []string{"localhost"}
}
