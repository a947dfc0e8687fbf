package kvindex

import (
	"errors"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
)

const logInterval = time.Minute

type metrics struct {
	scores, claims, releases, feedback *tally
	warnings, tokens                   *prometheus.CounterVec
	seconds                            prometheus.Histogram
}

func newMetrics(registry prometheus.Registerer, log logr.Logger) (*metrics, error) {
	m := &metrics{
		scores:   newTally("scores", "Requests to score. Unless the outcome is ok, all pods scored equally.", log),
		claims:   newTally("claims", "Claims for picked pods.", log),
		releases: newTally("releases", "Ends of claims. A claim whose end fails lasts for its whole hold.", log),
		feedback: newTally("feedback", "Reports of an engine's own token counts.", log),
		warnings: newCounter("warnings", "Warnings in kvindex's scores.", "code"),
		tokens:   newCounter("tokens", "Tokens of scored prompts: all, cached on the picked pod, and on the best.", "kind"),
		seconds: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "kvindex_plugin_score_seconds",
			Help:    "How long a request waited for its scores.",
			Buckets: prometheus.ExponentialBuckets(0.000125, 2, 14),
		}),
	}
	var err error
	for _, collector := range []prometheus.Collector{
		m.scores.counts, m.claims.counts, m.releases.counts, m.feedback.counts, m.warnings, m.tokens, m.seconds,
	} {
		err = errors.Join(err, registry.Register(collector))
	}
	return m, err
}

func newCounter(name, help, label string) *prometheus.CounterVec {
	return prometheus.NewCounterVec(prometheus.CounterOpts{Name: "kvindex_plugin_" + name + "_total", Help: help}, []string{label})
}

// tally counts one kind of call by outcome, and logs each kind of fault once in logInterval.
type tally struct {
	counts   *prometheus.CounterVec
	log      logr.Logger
	throttle map[outcome]*rate.Sometimes
}

func newTally(call, help string, log logr.Logger) *tally {
	t := &tally{newCounter(call, help, "outcome"), log.WithValues("call", call), map[outcome]*rate.Sometimes{}}
	for _, possible := range outcomes {
		t.counts.WithLabelValues(string(possible)) // From 0, so that a rate shows the first fault too.
	}
	for _, fault := range []outcome{timedOut, unreachable, unauthorized, refused, unavailable, badReply, dropped} {
		t.throttle[fault] = &rate.Sometimes{Interval: logInterval}
	}
	return t
}

func (t *tally) record(err error) {
	ended := outcomeOf(err)
	if throttle, isFault := t.throttle[ended]; isFault {
		throttle.Do(func() {
			t.log.Info("A call to kvindex failed; requests are still routed", "outcome", ended, "cause", err.Error())
		})
	}
	t.counts.WithLabelValues(string(ended)).Inc()
}
