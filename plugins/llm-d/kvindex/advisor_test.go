package kvindex

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"
)

func TestIDsArePackedAndTheClaimRepeatsThem(t *testing.T) {
	r, prompt := newRig(t, answering(200, usualReply)), byIDs()
	prompt.Media = []MediaItem{{"cat", 3, 4}}
	prompt.Fields = map[string]any{
		"model": "before the rewrite", "prompt": json.RawMessage("[1]"), "cache_salt": "a\nb",
		"stop": json.RawMessage("[\n]"), "limit": 0, "lora": "x", "pods": []string{"other"},
	}
	shared := `"model": "m", "cache_salt": "a\nb", "stop": [], "mm_items": [{"id": "cat", "offset": 3, "length": 4}]`

	advice := r.Advise(t.Context(), prompt, both)
	score := r.nextCall(t, "/v1/score")
	require.Equal(t, packedType, score.Header.Get("Content-Type"))
	require.JSONEq(t, `{`+shared+`, "pods": ["10.0.0.1:8000", "10.0.0.2:8000"], "return_token_ids": false}`, score.fields)
	require.Equal(t, prompt.TokenIDs, score.ids)
	require.InDelta(t, 0.8, advice.Score(podA), 1e-6)
	require.Zero(t, advice.Score(podB))
	require.Equal(t, 16, advice.CachedTokens(podA, 50))
	require.EqualValues(t, 1, testutil.ToFloat64(r.metrics.warnings.WithLabelValues("approximate")))

	r.Routed(advice, []Endpoint{podB})
	claim := r.nextCall(t, "/v1/claims")
	require.JSONEq(t, `{`+shared+`, "pod": "10.0.0.2:8000", "dp_rank": 0, "hold_seconds": 60}`, claim.fields)
	require.Equal(t, prompt.TokenIDs, claim.ids)
	require.Len(t, prompt.Fields, 7, "the caller's fields were changed")
}

func TestTextIsClaimedByTheIDsInTheReply(t *testing.T) {
	reply := `{"token_ids": [7, 8], "mm_items": [{"id": "cat", "offset": 0, "length": 1}],` + usualReply[1:]
	r, prompt := newRig(t, answering(200, reply)), byText()
	prompt.Fields["cache_salt"], prompt.Fields["truncate_prompt_tokens"] = "s", 2
	prompt.Fields["tools"] = json.RawMessage(`[{"z": 1.0, "a": 2}]`)

	r.Routed(r.Advise(t.Context(), prompt, both), []Endpoint{podA})
	score := r.nextCall(t, "/v1/score")
	require.Equal(t, jsonType, score.Header.Get("Content-Type"))
	require.Contains(t, score.fields, `"return_token_ids":true`)
	require.Contains(t, score.fields, `[{"z":1.0,"a":2}]`, "a template prints keys and numbers as they came")
	claim := r.nextCall(t, "/v1/claims")
	require.Equal(t, []uint32{7, 8}, claim.ids)
	require.JSONEq(t, `{"model": "m", "cache_salt": "s", "pod": "10.0.0.1:8000", "dp_rank": 0, "hold_seconds": 60,
		"mm_items": [{"id": "cat", "offset": 0, "length": 1}]}`, claim.fields)
}

func TestFeedbackHasThePredictionAndTheUsage(t *testing.T) {
	r := newRig(t, answering(200, usualReply))
	r.Served(r.Advise(t.Context(), byIDs(), both), podA, Usage{PromptTokens: 101, CachedTokens: 80})
	r.nextCall(t, "/v1/score")
	require.JSONEq(t, `{"model": "m", "pod": "10.0.0.1:8000", "dp_rank": 0, "predicted_prompt_tokens": 100,
		"predicted_cached_tokens": 32, "predicted_claimed_tokens": 48, "prompt_tokens": 101, "cached_tokens": 80}`,
		r.nextCall(t, "/v1/feedback").fields)
}

func TestWhatIsSentAfterAScore(t *testing.T) {
	usual := func(*Settings) {}
	for name, c := range map[string]struct {
		reply            string
		change           func(*Settings)
		steers           bool
		claims, feedback int
	}{
		"usual":         {usualReply, usual, true, 1, 1},
		"shadow":        {usualReply, func(s *Settings) { s.Shadow = true }, false, 0, 1},
		"no claims":     {usualReply, func(s *Settings) { s.Claims = false }, true, 0, 1},
		"no feedback":   {usualReply, func(s *Settings) { s.FeedbackRate = 0 }, true, 1, 0},
		"all is cached": {strings.Replace(usualReply, `: 32,`, `: 96,`, 1), usual, true, 0, 1},
		"ranks differ":  {strings.Replace(usualReply, `2:8000", "dp_rank": 0`, `1:8000", "dp_rank": 1`, 1), usual, true, 1, 0},
		"not tokenized": {`{"prompt_tokens": null, "token_ids": null, "pods": [{"pod": "10.0.0.1:8000"}]}`, usual, false, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, answering(200, c.reply), c.change)
			r.holdOutboxes(t)
			advice := r.Advise(t.Context(), byIDs(), both)
			r.Routed(advice, []Endpoint{podA})
			r.Served(advice, podA, Usage{100, 32})
			require.Equal(t, c.steers, advice.Score(podA) != advice.Score(podB))
			require.Equal(t, c.steers, advice.CachedTokens(podA, 100) > 0)
			require.Len(t, r.claims.waiting, c.claims)
			require.Len(t, r.feedback.waiting, c.feedback)
		})
	}
}

func TestAFailedScoreIsEqualForAllAndIsLoggedOnceWithoutThePrompt(t *testing.T) {
	quoting := `{"error": {"code": "bad_request", "message": "a secret"}}`
	redirect := func(w http.ResponseWriter, request *http.Request) { http.Redirect(w, request, "/v1/score", 307) }
	for name, c := range map[string]struct {
		answer   http.HandlerFunc
		timeout  string
		expected outcome
	}{
		"400":        {answering(400, quoting), "1m", refused},
		"401":        {answering(401, quoting), "1m", unauthorized},
		"429":        {answering(429, quoting), "1m", unavailable},
		"502":        {answering(502, "<p>a secret"), "1m", unavailable},
		"overloaded": {answering(503, `{"error": {"code": "overloaded", "message": "try again"}}`), "1m", unavailable},
		"redirect":   {redirect, "1m", refused},
		"not JSON":   {answering(200, "a secret"), "1m", badReply},
		"other JSON": {answering(200, "{}"), "1m", badReply},
		"negative":   {answering(200, strings.Replace(usualReply, "48", "-48", 1)), "1m", badReply},
		"hangs up":   {func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, "1m", unreachable},
		"silent":     {silent, "10ms", timedOut},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, c.answer, func(s *Settings) { s.Timeout = c.timeout })
			for range 3 {
				require.Zero(t, r.Advise(t.Context(), byText(), both))
			}
			require.Equal(t, 3, counted(r.metrics.scores, c.expected))
			require.Equal(t, 1, strings.Count(r.log(), "failed"))
			require.NotContains(t, r.log(), "secret")
		})
	}
}

func TestOnlySilencePausesScoring(t *testing.T) {
	const requests = 20 * silencesBeforePause
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	refusing := newRig(t, answering(400, ""))
	quiet := newRig(t, silent, func(s *Settings) { s.Timeout = "1ms" })
	for range requests {
		quiet.Advise(t.Context(), byIDs(), both)
		refusing.Advise(t.Context(), byIDs(), both)
		refusing.Advise(gone, byIDs(), both)
	}
	require.Positive(t, counted(quiet.metrics.scores, paused))
	require.Equal(t, requests, counted(refusing.metrics.scores, refused))
	require.Equal(t, requests, counted(refusing.metrics.scores, canceled))
}

func TestAFullQueueDropsAndCounts(t *testing.T) {
	r := newRig(t, answering(200, usualReply))
	r.holdOutboxes(t)
	advice := r.Advise(t.Context(), byIDs(), both)
	for range outboxCapacity + 3 {
		r.Routed(advice, []Endpoint{podA})
	}
	require.Equal(t, 3, counted(r.metrics.claims, dropped))
}

func TestScoresShareOneConnection(t *testing.T) {
	r, peers := newRig(t, answering(200, usualReply)), map[string]bool{}
	for range 20 {
		r.Advise(t.Context(), byIDs(), both)
		peers[r.nextCall(t, "/v1/score").RemoteAddr] = true
	}
	require.Len(t, peers, 1)
}

func TestConcurrentRequestsMakeEveryCall(t *testing.T) {
	const requests = 32
	r, routes := newRig(t, answering(200, usualReply)), map[string]int{}
	var group sync.WaitGroup
	for range requests {
		group.Go(func() {
			advice := r.Advise(t.Context(), byIDs(), both)
			r.Routed(advice, both)
			r.Ended(advice)
			r.Served(advice, podA, Usage{100, 32})
		})
	}
	group.Wait()
	for range 6 * requests {
		routes[(<-r.calls).URL.Path]++
	}
	require.Equal(t, map[string]int{
		"/v1/score": requests, "/v1/claims": 2 * requests, "/v1/claims/c1": 2 * requests, "/v1/feedback": requests,
	}, routes)
}

func TestTheKindAndTheAdapterReachTheClaim(t *testing.T) {
	r := newRig(t, answering(200, `{"token_ids": [7, 8],`+usualReply[1:]))
	prompt := Prompt{Model: "m", API: Embeddings, Fields: map[string]any{"input": "a", "lora_path": "sql"}}
	r.Routed(r.Advise(t.Context(), prompt, both), []Endpoint{podA})
	require.Equal(t, "api=embeddings", r.nextCall(t, "/v1/score").URL.RawQuery)
	claim := r.nextCall(t, "/v1/claims")
	require.Equal(t, "api=embeddings", claim.URL.RawQuery)
	require.JSONEq(t, `{"model": "m", "lora_path": "sql", "pod": "10.0.0.1:8000", "dp_rank": 0, "hold_seconds": 60}`, claim.fields)
}

func TestOnlyAFairComparisonIsReported(t *testing.T) {
	with := func(name, value string) Prompt { return Prompt{Fields: map[string]any{name: json.RawMessage(value)}} }
	inexact := strings.Replace(usualReply, "true", "false", 1)
	podsFault := strings.Replace(inexact, "approximate", "feedback_disagrees", 1)
	for name, c := range map[string]struct {
		prompt          Prompt
		reply           string
		cached, reports int
	}{
		"one choice":         {with("n", "1"), usualReply, 0, 1},
		"two choices":        {with("n", "2"), usualReply, 32, 0},
		"beams":              {with("use_beam_search", "true"), usualReply, 32, 0},
		"the client's tools": {with("tools", `[{"type": "function"}, {"name": "a"}]`), usualReply, 32, 1},
		"the engine's tool":  {with("tools", `[{"type": "mcp"}]`), usualReply, 32, 0},
		"a batch":            {Prompt{IsBatch: true}, usualReply, 32, 0},
		"reordered":          {Prompt{IsReordered: true}, usualReply, 32, 0},
		"a response's hit":   {Prompt{API: Responses}, usualReply, 32, 1},
		"a response's 0":     {Prompt{API: Responses}, usualReply, 0, 0},
		"a doubted request":  {Prompt{}, inexact, 32, 0},
		"a doubted pod":      {Prompt{}, podsFault, 32, 1},
		"an unknown pod":     {Prompt{}, strings.Replace(podsFault, "false", `false, "state": "unknown"`, 1), 32, 0},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, answering(200, c.reply))
			r.holdOutboxes(t)
			r.Served(r.Advise(t.Context(), c.prompt, both), podA, Usage{100, c.cached})
			require.Len(t, r.feedback.waiting, c.reports)
		})
	}
}

func TestEachClaimIsEndedOnceEvenIfItsRequestEndsFirst(t *testing.T) {
	r := newRig(t, answering(200, usualReply))
	r.holdOutboxes(t)
	advice := r.Advise(t.Context(), byIDs(), both)
	r.nextCall(t, "/v1/score")
	r.Routed(advice, both)
	(<-r.claims.waiting)()
	r.nextCall(t, "/v1/claims")
	require.Empty(t, r.releases.waiting)

	r.Prefilled(advice)
	require.Len(t, r.releases.waiting, 1)
	r.Ended(advice)
	r.Ended(advice)
	require.Len(t, r.releases.waiting, 1, "the second claim has no id yet")
	(<-r.claims.waiting)()
	r.nextCall(t, "/v1/claims")
	require.Len(t, r.releases.waiting, 2)
	(<-r.releases.waiting)()
	require.Equal(t, http.MethodDelete, r.nextCall(t, "/v1/claims/c1").Method)
}

func TestAReleaseThatFindsNoReplicaIsSentAgain(t *testing.T) {
	var attempts atomic.Int32
	r := newRig(t, func(w http.ResponseWriter, _ *http.Request) {
		switch attempts.Add(1) {
		case 1:
			panic(http.ErrAbortHandler)
		case 2:
			w.WriteHeader(http.StatusBadGateway)
		}
	})
	r.release("c1")
	for range 3 {
		r.nextCall(t, "/v1/claims/c1")
	}
	require.Eventually(t, func() bool { return counted(r.metrics.releases, succeeded) == 1 }, time.Minute, time.Millisecond)
}
