package speed

import (
	"strings"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestCardsAreRatedByTheNamesThatDriversGive(t *testing.T) {
	for model, entry := range map[string]string{
		"NVIDIA A100-SXM4-40GB": "A100", "NVIDIA A10": "A10", "NVIDIA RTX A1000": "RTX A1000", "Tesla T4": "T4",
		"NVIDIA GeForce GTX 1080 Ti": "GTX 1080 Ti", "NVIDIA GeForce GTX 970": "GTX", "NVIDIA H100 PCIe": "H100 PCIe",
		"NVIDIA H100 80GB HBM3": "H100", "Quadro RTX 4000": "Quadro RTX 4000", "Tesla V100-PCIE-32GB": "V100",
		"NVIDIA RTX 4000 Ada Generation": "RTX 4000 Ada", "NVIDIA Z9000": "",
	} {
		if got := rate(model, ratings); got != ratings[entry] || entry != "" && got == 0 {
			t.Errorf("%s rates %d, and %q %d", model, got, entry, ratings[entry])
		}
	}
}

func TestLikeProcessorsAreEqualAndAnAdminHasTheLastWord(t *testing.T) {
	member := func(name, processor string, measured uint32, model string) *pb.Member {
		return &pb.Member{
			Name: name, Facts: &pb.Facts{Processor: processor, CoreSpeed: measured, Gpus: []*pb.Gpu{{Model: model}}},
		}
	}
	members := []*pb.Member{
		member("calm", "new", 100, "A100"), member("loaded", "new", 55, "Z9000"), member("near", "other", 97, "A100"),
		member("old", "old", 50, "Z10"), member("unmeasured", "", 0, "A100"), member("gone", "best", 900, "H100"),
	}
	members[5].Removed = true
	for settings, want := range map[Settings][5][2]float64{
		{}: {3: {0.5, 0}},
		{Cores: "old=200, loaded=20", GPUs: "z10=25,A100=50"}: {{0.5, 0}, {0.9, 0}, {0.5, 0}, {0, 0.5}, {0, 0}},
	} {
		table := Survey(members, settings)
		for i, m := range members[:5] {
			if got := [2]float64{table.CoresLag(m), table.CardLag(m.GetFacts().GetGpus()[0])}; got != want[i] {
				t.Errorf("with %v, %s lags by %v, want %v", settings, m.GetName(), got, want[i])
			}
		}
	}
}

func TestBadFiguresAreRefused(t *testing.T) {
	for _, text := range []string{"m1", "m1=0", "m1=1.5", "=3", "-=3", "m1=10001", strings.Repeat("a=1,", 5000)} {
		if Check(text) == nil {
			t.Errorf("%.20q was taken", text)
		}
	}
}
