package dashboard

import (
	"context"
	"embed"
	"html/template"
	"net/http"
	"strings"
	"sync"
)

var (
	//go:embed static
	static embed.FS
	//go:embed templates
	templateFiles embed.FS
	// Every command links this package, and few need these parsed.
	templates = sync.OnceValue(func() *template.Template {
		return template.Must(template.New("").Funcs(functions).ParseFS(templateFiles, "templates/*.html"))
	})
)

// drawer gathers what a page shows. A refusal is shown in its place; any other error leaves the last frame standing.
type drawer func(context.Context, *visit) (page, error)

var pages = map[string]drawer{
	"/{$}":                    drawFleet,
	"/members/{member}":       drawMember,
	"/mine":                   drawMine,
	"/timeline":               drawTimeline,
	"/work":                   drawWork,
	"/work/{keyspace}/{name}": drawOneWork,
	"/moves":                  drawMoves,
	"/moves/{move}":           drawMove,
	"/pools":                  drawPools,
	"/share":                  drawShare,
}

type page struct {
	title, template string
	data            any
}

func (p page) render() (string, error) {
	var html strings.Builder
	err := templates().ExecuteTemplate(&html, p.template, p.data)
	return html.String(), err
}

// serveShell needs no sign-in, since the shell is the same for every page and holds nothing of the fleet.
func serveShell(w http.ResponseWriter, r *http.Request) {
	http.ServeFileFS(w, r, static, "static/shell.html")
}

func serveStatic(w http.ResponseWriter, r *http.Request) {
	http.ServeFileFS(w, r, static, "static/"+r.PathValue("file"))
}
