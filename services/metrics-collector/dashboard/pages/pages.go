// Package pages draws the dashboard's pages from what a viewer has been told.
package pages

import (
	"context"
	"embed"
	"html/template"
	"strings"
	"sync"
)

var (
	//go:embed templates
	templateFiles embed.FS
	// Every command links this package, and few need these parsed.
	templates = sync.OnceValue(func() *template.Template {
		return template.Must(template.New("").Funcs(functions).ParseFS(templateFiles, "templates/*.html"))
	})
)

// Drawer gathers what a page shows. A refusal is shown in its place; any other error leaves the last frame standing.
type Drawer func(context.Context, *Visit) (Page, error)

// ByPattern has every page, under its route.
var ByPattern = map[string]Drawer{
	"/{$}":                            drawFleet,
	"/members/{member}":               drawMember,
	"/mine":                           drawMine,
	"/timeline":                       drawTimeline,
	"/work":                           drawWork,
	"/work/{keyspace}/{name}":         drawOneWork,
	"/work/{keyspace}/{name}/results": drawResults,
	"/moves":                          drawMoves,
	"/moves/{move}":                   drawMove,
	"/pools":                          drawPools,
	"/share":                          drawShare,
}

// Page is a template and what fills it.
type Page struct {
	Title, template string
	data            any
}

// Render gives the HTML.
func (p Page) Render() (string, error) {
	var html strings.Builder
	err := templates().ExecuteTemplate(&html, p.template, p.data)
	return html.String(), err
}

// Problem shows a refusal.
func Problem(err error) Page { return Page{"Nothing here", "problem", err.Error()} }
