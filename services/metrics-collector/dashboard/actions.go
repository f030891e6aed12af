package dashboard

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/lending"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// action does what a form asks, as its user, and says how that went.
type action func(ctx context.Context, c *client.Client, form url.Values) (string, error)

var actions = map[string]action{
	string(fleet.Cancel): steer((*client.Client).Cancel), string(fleet.Pause): steer((*client.Client).Pause),
	string(fleet.Resume): steer((*client.Client).Resume), string(fleet.Retry): steer((*client.Client).Retry),
	"reclaim": reclaim, "lend": lend,
}

func (d *Dashboard) act(do action) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		outcome, err := d.attempt(r, do)
		if err != nil {
			refuse(w, err)
			return
		}
		say(w, outcome)
	}
}

func (d *Dashboard) attempt(r *http.Request, do action) (string, error) {
	if err := r.ParseForm(); err != nil {
		return "", fleet.Refuse(fleet.Invalid, "the form cannot be read (%v); reload the page", err)
	}
	v, err := d.authenticate(r.Context(), r)
	if err != nil {
		return "", err
	}
	if v.ReadOnly {
		return "", fleet.Refuse(fleet.Forbidden,
			"this browser was signed in only to look; run `sublet dashboard` for a link that can do more")
	}
	defer v.Own.Invalidate()
	return do(r.Context(), v.Own.Client, r.PostForm)
}

func steer(ask func(*client.Client, context.Context, string) (*pb.WriteReply, error)) action {
	return func(ctx context.Context, c *client.Client, form url.Values) (string, error) {
		reply, err := ask(c.In(form.Get("keyspace")), ctx, form.Get("name"))
		var said []string
		for _, effect := range reply.GetEffects() {
			said = append(said,
				strings.TrimSpace(fmt.Sprintf("%s is %s %s", effect.GetName(), effect.GetResult(), effect.GetNote())))
		}
		return strings.Join(said, "; "), err
	}
}

func reclaim(ctx context.Context, c *client.Client, form url.Values) (string, error) {
	r := &pb.Reclaim{}
	if text := form.Get("for"); text != "" {
		lasts, err := units.ParseDuration(text)
		if err != nil {
			return "", fleet.Refuse(fleet.Invalid, "for: %v", err)
		}
		r.Until = timestamppb.New(time.Now().Add(lasts))
	}
	if text := form.Get("gpu"); text != "" {
		index, err := strconv.ParseUint(text, 10, 16)
		if err != nil {
			return "", fleet.Refuse(fleet.Invalid, "gpu: %.80q is not a GPU's index; choose one from the list", text)
		}
		r.Gpus = []uint32{uint32(index)}
	}
	return order(ctx, c, form.Get("member"), &pb.OwnerRequest{Order: &pb.OwnerRequest_Reclaim{Reclaim: r}}, "is reclaimed")
}

func lend(ctx context.Context, c *client.Client, form url.Values) (string, error) {
	change := &pb.LendingChange{}
	for _, term := range lending.Terms {
		if !form.Has(term.Name) {
			continue
		}
		if err := term.Change(change, strings.TrimSpace(form.Get(term.Name))); err != nil {
			return "", fleet.Refuse(fleet.Invalid, "%s: %v", term.Name, err)
		}
	}
	outcome := "has new terms"
	if len(change.GetFields()) == 0 {
		// An order that names no term ends the reclaims, which the form of terms never means.
		if outcome = "is lent, on its terms"; form.Has("terms") {
			return "no term was changed", nil
		}
	}
	return order(ctx, c, form.Get("member"), &pb.OwnerRequest{Order: &pb.OwnerRequest_Lend{Lend: change}}, outcome)
}

func order(ctx context.Context, c *client.Client, member string, req *pb.OwnerRequest, outcome string) (string, error) {
	reply, err := c.Order(ctx, member, req, nil)
	if err != nil {
		return "", fmt.Errorf("%.63s: %w", member, err)
	}
	if outcome = member + " " + outcome; len(req.GetReclaim().GetGpus()) > 0 {
		outcome = fmt.Sprintf("GPU %d of %s", req.GetReclaim().GetGpus()[0], outcome)
	}
	if way := reply.GetInTheWay(); len(way) > 0 {
		outcome += ", and waits for: " + strings.Join(way, ", ")
	}
	return strings.TrimSuffix(outcome+"; "+reply.GetWarning(), "; "), nil
}
