package dashboard

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/pages"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const (
	// drawWithin is short enough that a page hears something before it takes the connection for lost.
	drawWithin  = 4 * time.Second
	writeWithin = 10 * time.Second
)

// frame is one server-sent event: a whole page, or why there is none. With neither, nothing has changed.
type frame struct {
	Title     string `json:"title,omitempty"`
	HTML      string `json:"html,omitempty"`
	User      string `json:"user,omitempty"`
	Trouble   string `json:"trouble,omitempty"`
	SignedOut bool   `json:"signedOut,omitempty"`
}

// live sends a page for as long as the browser listens and its sign-in holds.
func (d *Dashboard) live(draw pages.Drawer) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		g, ok := d.signIns.Check(credentialsOf(r))
		if !ok {
			refuse(w, errSignedOut)
			return
		}
		if err := d.signIns.CountStream(r.Context(), g.Name); err != nil {
			refuse(w, err)
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		// Without this, nginx would hold the frames back.
		w.Header().Set("X-Accel-Buffering", "no")
		for shown := (frame{}); ; {
			began, next := time.Now(), d.frame(r, draw)
			if next == shown && next.Trouble == "" {
				next = frame{}
			} else {
				shown = next
			}
			if send(w, next) != nil || next.SignedOut || !bus.Pause(r.Context(), viewer.FrameEvery-time.Since(began)) {
				return
			}
		}
	}
}

func send(w http.ResponseWriter, f frame) error {
	control, encoder := http.NewResponseController(w), json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	errDeadline := control.SetWriteDeadline(time.Now().Add(writeWithin))
	_, errOpen := w.Write([]byte("data: "))
	errFrame := encoder.Encode(f)
	_, errClose := w.Write([]byte("\n"))
	return errors.Join(errDeadline, errOpen, errFrame, errClose, control.Flush())
}

func (d *Dashboard) frame(r *http.Request, draw pages.Drawer) frame {
	ctx, cancel := context.WithTimeout(r.Context(), drawWithin)
	defer cancel()
	v, err := d.authenticate(ctx, r)
	if errors.Is(err, errSignedOut) || errors.Is(err, client.ErrRevoked) {
		return frame{SignedOut: true}
	}
	var p pages.Page
	if err == nil {
		if p, err = draw(ctx, v); client.Code(err) != 0 {
			p, err = pages.Problem(err), nil
		}
	}
	if err != nil {
		return frame{Trouble: err.Error()}
	}
	html, err := p.Render()
	if err != nil {
		d.Log.Error("cannot draw a page", "path", r.URL.Path, "error", err)
		return frame{Trouble: "this page cannot be drawn, which is a bug in sublet; its log has the cause"}
	}
	return frame{Title: p.Title, HTML: html, User: v.Who()}
}
