package kvindex

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"
)

var (
	podA = Endpoint{Host: "10.0.0.1", Port: 8000}
	podB = Endpoint{Host: "10.0.0.2", Port: 8000}
	both = []Endpoint{podA, podB}
)

// Of 100 tokens, A holds 32 and has a claim on 48 more.
const usualReply = `{"prompt_tokens": 100, "claim_id": "c1", "warnings": [{"code": "approximate"}], "pods": [
	{"pod": "10.0.0.1:8000", "dp_rank": 0, "score": 0.32, "cached_tokens": 32, "claimed_tokens": 48, "exact": true},
	{"pod": "10.0.0.2:8000", "dp_rank": 0, "score": 0, "cached_tokens": 0}]}`

// call is a request as the server saw it.
type call struct {
	*http.Request
	fields string
	ids    []uint32
}

// rig is an Advisor, and a server in kvindex's place.
type rig struct {
	*Advisor
	server *httptest.Server
	calls  chan call
	mutex  sync.Mutex
	logged []string
}

func answering(status int, reply string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, reply)
	}
}

func silent(_ http.ResponseWriter, request *http.Request) { <-request.Context().Done() }

func newRig(t *testing.T, answer http.HandlerFunc, changes ...func(*Settings)) *rig {
	t.Setenv(keyVariable, "") // So that it is restored afterwards.
	require.NoError(t, os.Unsetenv(keyVariable))
	r := &rig{calls: make(chan call, 4*outboxCapacity)}
	r.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		content, _ := io.ReadAll(request.Body)
		head, packed, _ := bytes.Cut(content, []byte("\n"))
		ids := make([]uint32, len(packed)/4)
		_, _ = binary.Decode(packed, binary.LittleEndian, ids)
		r.calls <- call{request, string(head), ids}
		answer(w, request)
	}))
	t.Cleanup(r.server.Close)
	settings := Settings{URL: r.server.URL, Timeout: "1m", Claims: true, Hold: "1m", FeedbackRate: 1}
	for _, change := range changes {
		change(&settings)
	}
	var err error
	r.Advisor, err = NewAdvisor(t.Context(), settings, prometheus.NewRegistry(), funcr.New(r.keepLine, funcr.Options{}))
	require.NoError(t, err)
	return r
}

func (r *rig) keepLine(_, line string) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.logged = append(r.logged, line)
}

func (r *rig) log() string {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return strings.Join(r.logged, "\n")
}

func (r *rig) nextCall(t *testing.T, route string) call {
	t.Helper()
	select {
	case next := <-r.calls:
		require.Equal(t, route, next.URL.Path)
		return next
	case <-time.After(time.Minute):
		require.FailNow(t, "no call to "+route)
		return call{}
	}
}

// holdOutboxes leaves what is sent in the queues, where a test can count it without waiting.
func (r *rig) holdOutboxes(t *testing.T) {
	r.claims = newOutbox(t.Context(), 0, time.Minute, r.metrics.claims.record)
	r.releases = newOutbox(t.Context(), 0, time.Minute, r.metrics.releases.record)
	r.feedback = newOutbox(t.Context(), 0, time.Minute, r.metrics.feedback.record)
}

func counted(t *tally, ended outcome) int {
	return int(testutil.ToFloat64(t.counts.WithLabelValues(string(ended))))
}

func idsFrom(first uint32, count int) []uint32 {
	ids := make([]uint32, count)
	for i := range ids {
		ids[i] = first + uint32(i)
	}
	return ids
}

func byIDs() Prompt { return Prompt{Model: "m", TokenIDs: idsFrom(1<<32-100, 100)} }

func byText() Prompt {
	return Prompt{Model: "m", Fields: map[string]any{"prompt": json.RawMessage(`"a secret"`)}}
}
