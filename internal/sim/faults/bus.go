package faults

import (
	"slices"
	"time"
)

const (
	// roughShare of messages are lost in bad weather, as many are late, and as many come twice.
	roughShare = 0.15
	latestBy   = 6 * time.Second
)

// bus holds the messages that are on their way.
type bus struct {
	messages []message
	// rough counts the spells of bad weather, and away the outages, that are under way.
	rough, away int
}

// peer is either end of a message.
type peer interface{ connected() bool }

type message struct {
	at     time.Duration
	to     peer
	arrive func()
}

func (w *world) send(from, to peer, arrive func()) {
	copies, share := 1, 0.0
	if w.bus.rough > 0 {
		share = roughShare
	}
	if !from.connected() || w.chance(share) {
		return
	}
	if w.chance(share) {
		copies++
	}
	for i := range copies {
		at := w.now
		if i > 0 || w.chance(share) {
			at += w.upTo(latestBy)
		}
		w.bus.messages = append(w.bus.messages, message{at, to, arrive})
	}
}

func (b *bus) deliver(now time.Duration) {
	var due []message
	b.messages = slices.DeleteFunc(b.messages, func(m message) bool {
		if m.at <= now {
			due = append(due, m)
		}
		return m.at <= now
	})
	for _, m := range due {
		if m.to.connected() {
			m.arrive()
		}
	}
}
