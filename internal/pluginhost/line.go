package pluginhost

// Line holds ids in the order in which they came, each once. Its zero value is ready.
type Line struct {
	order []string
	has   map[string]bool
}

// Add leaves an id that is there already in its place, so asking for all again never starves the last.
func (l *Line) Add(id string) {
	if l.has == nil {
		l.has = map[string]bool{}
	}
	if !l.has[id] {
		l.has[id], l.order = true, append(l.order, id)
	}
}

// Len counts the ids.
func (l *Line) Len() int { return len(l.order) }

// Next takes the first, or returns "".
func (l *Line) Next() (id string) {
	if len(l.order) > 0 {
		id, l.order = l.order[0], l.order[1:]
		delete(l.has, id)
	}
	return id
}
