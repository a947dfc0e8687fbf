// Package kvindex advises a scheduler by a kvindex service: it scores endpoints, claims the picked ones,
// and reports what engines then counted. It knows no particular scheduler, and never fails a request.
package kvindex

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/sony/gobreaker/v2"
)

const (
	// After this many scores in a row get no answer, requests stop waiting, but for one in each pause.
	silencesBeforePause = 5
	pause               = time.Second

	// Claims have workers of their own, so that they never wait behind feedback.
	claimWorkers    = 16
	releaseWorkers  = 16
	feedbackWorkers = 2

	// These include the wait in the queue. A late claim has missed its burst, but a late release still counts.
	sendTimeout    = 2 * time.Second
	releaseTimeout = time.Minute

	// Each pause before a release is tried again is four times the last.
	firstReleasePause = 250 * time.Millisecond
	lastReleasePause  = 16 * time.Second

	// recomputedTokens is what a pod that holds the whole prompt still computes, at the usual block size.
	recomputedTokens = 16
)

// Usage is an engine's own count for a request.
type Usage struct {
	PromptTokens int
	CachedTokens int
}

// Advisor is safe for concurrent use.
type Advisor struct {
	settings                   Settings
	timeout, hold              time.Duration
	client                     *client
	breaker                    *gobreaker.CircuitBreaker[ranking]
	claims, releases, feedback *outbox
	metrics                    *metrics
	// namesLaterPorts is what the last reply has shown to be needed, with RankPerPort.
	namesLaterPorts atomic.Bool
}

// NewAdvisor checks the settings, but does not need kvindex to be up. Its workers stop with ctx.
func NewAdvisor(ctx context.Context, settings Settings, registry prometheus.Registerer, log logr.Logger) (*Advisor, error) {
	timeout, timeoutErr := settings.timeout()
	hold, holdErr := settings.hold()
	client, clientErr := newClient(settings)
	if err := errors.Join(clientErr, timeoutErr, holdErr); err != nil {
		return nil, err
	}
	if settings.FeedbackRate < 0 || settings.FeedbackRate > 1 {
		return nil, fmt.Errorf("feedbackRate: %v is not between 0 and 1", settings.FeedbackRate)
	}
	metrics, err := newMetrics(registry, log)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, client.close)
	return &Advisor{
		settings: settings,
		timeout:  timeout,
		hold:     hold,
		client:   client,
		breaker:  newBreaker(),
		claims:   newOutbox(ctx, claimWorkers, sendTimeout, metrics.claims.record),
		releases: newOutbox(ctx, releaseWorkers, releaseTimeout, metrics.releases.record),
		feedback: newOutbox(ctx, feedbackWorkers, sendTimeout, metrics.feedback.record),
		metrics:  metrics,
	}, nil
}

// newBreaker heeds only silence: a refusal is quick, and may concern one client's request alone.
func newBreaker() *gobreaker.CircuitBreaker[ranking] {
	return gobreaker.NewCircuitBreaker[ranking](gobreaker.Settings{
		Timeout:      pause,
		ReadyToTrip:  func(counts gobreaker.Counts) bool { return counts.ConsecutiveFailures >= silencesBeforePause },
		IsExcluded:   func(err error) bool { return outcomeOf(err) == canceled },
		IsSuccessful: func(err error) bool { return outcomeOf(err) != timedOut && outcomeOf(err) != unreachable },
	})
}

// Timeout is the longest that Advise takes.
func (a *Advisor) Timeout() time.Duration { return a.timeout }

// Advise asks kvindex about the endpoints. If that fails, it counts the cause and gives the zero Advice.
func (a *Advisor) Advise(ctx context.Context, prompt Prompt, endpoints []Endpoint) Advice {
	defer prometheus.NewTimer(a.metrics.seconds).ObserveDuration()
	ranked, holdings, err := a.rank(ctx, prompt, endpoints)
	a.metrics.scores.record(err)
	for _, warning := range ranked.Warnings {
		a.metrics.warnings.WithLabelValues(warning.Code).Inc()
	}
	if err != nil || ranked.PromptTokens == 0 {
		return Advice{}
	}
	advice := Advice{
		holds:           &holds{},
		asked:           prompt,
		prompt:          prompt,
		mayDoubtRequest: ranked.mayDoubtRequest(),
		promptTokens:    ranked.PromptTokens,
		holdings:        holdings,
	}
	if ranked.TokenIDs != nil {
		advice.prompt = prompt.tokenized(ranked.TokenIDs, ranked.Media)
	}
	if !a.settings.Shadow {
		advice.scores = steer(advice.holdings, advice.prompt.TokenIDs)
	}
	return advice
}

// Unsupported counts a request that has no Prompt to ask about.
func (a *Advisor) Unsupported() { a.metrics.scores.record(errUnsupported) }

// Routed takes the endpoints that will hold the prompt, starting with the one that computes it,
// and claims them in the background. Call Ended when the request is over.
func (a *Advisor) Routed(advice Advice, holders []Endpoint) {
	if advice.promptTokens == 0 || len(holders) == 0 {
		return
	}
	a.countTokens(advice, holders[0])
	if !a.isClaiming() {
		return
	}
	for i, endpoint := range holders {
		own := &advice.holds.answering
		if i < len(holders)-1 {
			own = &advice.holds.prefilling
		}
		if held, found := advice.holdings[endpoint]; found && advice.promptTokens-held.CachedTokens > recomputedTokens {
			a.claims.send(func(ctx context.Context) error {
				id, err := a.client.claim(ctx, advice.prompt, held.Pod, held.Rank, a.hold)
				if own.confirm(id) {
					a.release(id)
				}
				return err
			})
		}
	}
}

// Prefilled ends the claim on a pod that only computed the prompt. It may be called any number of times.
func (a *Advisor) Prefilled(advice Advice) {
	if advice.holds != nil {
		a.release(advice.holds.prefilling.end())
	}
}

// Ended ends a request's claims, whether it has finished, has failed or was left by its client.
func (a *Advisor) Ended(advice Advice) {
	if advice.holds != nil {
		a.Prefilled(advice)
		a.release(advice.holds.answering.end())
	}
}

func (a *Advisor) release(id string) {
	if id != "" {
		a.releaseOrRetry(id, firstReleasePause)
	}
}

// releaseOrRetry tries again after the pause, since a shared store keeps a claim while a replica restarts.
func (a *Advisor) releaseOrRetry(id string, pause time.Duration) {
	a.releases.send(func(ctx context.Context) error {
		err := a.client.release(ctx, id)
		if ended := outcomeOf(err); (ended == unreachable || ended == unavailable) && pause <= lastReleasePause {
			time.AfterFunc(pause, func() { a.releaseOrRetry(id, 4*pause) })
		}
		return err
	})
}

// Served reports a sample of predictions in the background, each beside the engine's own count.
// It leaves out those that may be wrong through no fault of the pod.
func (a *Advisor) Served(advice Advice, endpoint Endpoint, usage Usage) {
	held, found := advice.holdings[endpoint]
	if !found || held.ranksDiffer || rand.Float64() >= a.settings.FeedbackRate {
		return
	}
	if !advice.asked.isCountedBy(usage) || (!held.Exact && (advice.mayDoubtRequest || held.State == "unknown")) {
		return
	}
	observed := feedback{
		Model:                  advice.prompt.Model,
		Pod:                    held.Pod,
		Rank:                   held.Rank,
		PredictedPromptTokens:  advice.promptTokens,
		PredictedCachedTokens:  held.CachedTokens,
		PredictedClaimedTokens: held.ClaimedTokens,
		PromptTokens:           usage.PromptTokens,
		CachedTokens:           usage.CachedTokens,
	}
	a.feedback.send(func(ctx context.Context) error { return a.client.report(ctx, observed) })
}

func (a *Advisor) isClaiming() bool { return a.settings.Claims && !a.settings.Shadow }

func (a *Advisor) rank(ctx context.Context, prompt Prompt, endpoints []Endpoint) (ranking, map[Endpoint]holding, error) {
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	if !a.settings.RankPerPort {
		ranked, err := a.score(ctx, prompt, endpoints, false)
		return ranked, findHoldings(ranked, endpoints), err
	}
	// Later ports are named only where kvindex may know them, since it warns of each name that it does not.
	for named := a.namesLaterPorts.Load(); ; named = true {
		ranked, err := a.score(ctx, prompt, endpoints, named)
		if err != nil || ranked.PromptTokens == 0 {
			return ranked, nil, err
		}
		holdings, maySplit := findRankHoldings(ranked, endpoints)
		a.namesLaterPorts.Store(maySplit)
		if named || !maySplit {
			return ranked, holdings, nil
		}
	}
}

func (a *Advisor) score(ctx context.Context, prompt Prompt, endpoints []Endpoint, namesLaterPorts bool) (ranking, error) {
	pods := make([]string, 0, len(endpoints))
	var last Endpoint
	for _, endpoint := range endpoints {
		if first := endpoint.first(); a.settings.RankPerPort && first != last {
			pods, last = append(pods, first.name()), first
		}
		if !a.settings.RankPerPort || (namesLaterPorts && endpoint.RankIndex > 0) {
			pods = append(pods, endpoint.name())
		}
	}
	return a.breaker.Execute(func() (ranking, error) {
		// Packed ids are one prompt's, so a batch is claimed by its body.
		return a.client.score(ctx, prompt, pods, a.isClaiming() && prompt.TokenIDs == nil && !prompt.IsBatch)
	})
}

func (a *Advisor) countTokens(advice Advice, picked Endpoint) {
	best := 0
	for _, held := range advice.holdings {
		best = max(best, held.CachedTokens)
	}
	a.metrics.tokens.WithLabelValues("prompt").Add(float64(advice.promptTokens))
	a.metrics.tokens.WithLabelValues("picked").Add(float64(advice.holdings[picked].CachedTokens))
	a.metrics.tokens.WithLabelValues("best").Add(float64(best))
}
