package fleet

import "testing"

func TestShareLeavesSmallHoldersAllThatTheyHave(t *testing.T) {
	for _, c := range []struct {
		held []int
		want int
	}{
		{nil, 100}, {[]int{60, 40}, 100}, {[]int{500}, 100}, {[]int{500, 1}, 99}, {[]int{500, 500}, 50},
		{[]int{10, 500, 30, 31}, 30}, {[]int{0, 101}, 100},
	} {
		if got := Share(100, c.held); got != c.want {
			t.Errorf("with %v the share is %d, not %d", c.held, got, c.want)
		}
	}
}

func TestACapIsTheSameOnceItIsStored(t *testing.T) {
	set, err := DefaultSettings().With(map[string]string{"cap.results": "100MB"})
	if stored := DefaultSettings().withStored(map[string]string{"cap.results": set.Text("cap.results")}); err != nil ||
		stored != set {
		t.Errorf("%v became %v (%v)", set.Caps, stored.Caps, err)
	}
	for _, text := range []string{"0B", "12", "1TiB", "lots"} {
		if _, err := set.With(map[string]string{"cap.results": text}); err == nil {
			t.Errorf("%q was taken", text)
		}
	}
}
