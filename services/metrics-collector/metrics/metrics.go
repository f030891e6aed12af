// Package metrics serves a fleet's figures to Prometheus.
//
// There is no sign-in, so nothing here names a user, a keyspace, a piece of work or a pool.
// Every label has a bounded set of values.
package metrics

import (
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/histogram"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/history"
)

const (
	// askWithin leaves room in Prometheus's default timeout of 10 s.
	askWithin = 4 * time.Second
	// answersLast keeps any number of scrapers from being a load on the leader.
	answersLast = time.Second
	// Two is a pair of Prometheus servers. Each scrape of a large fleet takes tens of MiB.
	scrapesAtOnce = 2
	writeWithin   = 30 * time.Second
)

// Handler serves /metrics. The book must tell members of its samples.
func Handler(ctx context.Context, js jetstream.JetStream, book *history.Book, members *Members) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(&exporter{ctx: ctx, js: js, book: book, members: members},
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	handler := promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: scrapesAtOnce})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// A scraper that stops reading must not keep its turn.
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(writeWithin))
		handler.ServeHTTP(w, r)
	})
}

// exporter asks for nothing until it is scraped.
type exporter struct {
	ctx     context.Context
	js      jetstream.JetStream
	book    *history.Book
	members *Members

	mu      sync.Mutex
	last    answers
	askedAt time.Time
}

// answers has nil for whatever did not answer.
type answers struct {
	current bool
	vitals  *pb.Vitals
	pools   *pb.PoolPage
	stores  []*jetstream.StreamInfo
}

func (e *exporter) ask() answers {
	e.mu.Lock()
	defer e.mu.Unlock()
	if time.Since(e.askedAt) < answersLast {
		return e.last
	}
	ctx, cancel := context.WithTimeout(e.ctx, askWithin)
	defer cancel()
	var a answers
	var asking sync.WaitGroup
	asking.Go(func() { a.current = e.book.CatchUp(ctx) == nil })
	asking.Go(func() { a.vitals = askLeader(ctx, e.js.Conn()) })
	asking.Go(func() { a.pools = askPools(ctx, e.js.Conn()) })
	asking.Go(func() { a.stores, _ = bus.Streams(ctx, e.js) }) // Those that are left out read as a gap.
	asking.Wait()
	e.last, e.askedAt = a, time.Now()
	return a
}

// Describe implements prometheus.Collector.
func (e *exporter) Describe(descs chan<- *prometheus.Desc) {
	for _, metric := range described {
		descs <- metric.desc
	}
}

// Collect leaves out what it could not learn, so that an outage reads as a gap and not as zeros.
func (e *exporter) Collect(metrics chan<- prometheus.Metric) {
	a, out := e.ask(), sink(metrics)
	out.flag(historyUp, a.current)
	summary := e.book.Summary()
	if summary.Totals != nil {
		out.totals(summary.Totals)
	}
	if out.flag(leaderUp, a.vitals != nil); a.vitals != nil {
		out.vitals(a.vitals)
	}
	if out.flag(warmPoolUp, a.pools != nil); a.pools != nil {
		out.pools(a.pools.GetPools())
	}
	out.stores(a.stores)
	if a.current {
		e.members.collect(out, summary.At, a.vitals)
	}
}

// Metric describes one of those that are served.
type Metric struct {
	Name, Help string
	Labels     []string
	desc       *prometheus.Desc
}

// described is filled as the package starts.
var described []Metric

// Catalogue lists the metrics, for the reference.
func Catalogue() []Metric { return described }

func describe(name, help string, labels ...string) *prometheus.Desc {
	desc := prometheus.NewDesc("sublet_"+name, help, labels, nil)
	described = append(described, Metric{"sublet_" + name, help, labels, desc})
	return desc
}

// sink drops a metric whose labels are not text, which only a damaged record could cause.
type sink chan<- prometheus.Metric

func (s sink) send(metric prometheus.Metric, err error) {
	if err == nil {
		s <- metric
	}
}

func (s sink) gauge(desc *prometheus.Desc, value float64, labels ...string) {
	s.send(prometheus.NewConstMetric(desc, prometheus.GaugeValue, value, labels...))
}

func (s sink) counter(desc *prometheus.Desc, value float64, labels ...string) {
	s.send(prometheus.NewConstMetric(desc, prometheus.CounterValue, value, labels...))
}

func (s sink) histogram(desc *prometheus.Desc, h *pb.Histogram, labels ...string) {
	count, upTo := histogram.Cumulative(h)
	s.send(prometheus.NewConstHistogram(desc, count, h.GetSum(), upTo, labels...))
}

func (s sink) flag(desc *prometheus.Desc, on bool) {
	var value float64
	if on {
		value = 1
	}
	s.gauge(desc, value)
}
