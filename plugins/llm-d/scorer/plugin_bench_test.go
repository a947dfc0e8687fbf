package scorer

import (
	"encoding/json"
	"flag"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/datalayer"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/plugin"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/requesthandling"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/scheduling"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requesthandling/parsers/openai"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
)

var (
	benchURL  = flag.String("url", "", "a running kvindex")
	benchPods = flag.String("pods", "", "its pods, with commas between them")
	benchBody = flag.String("body", "", "a file with a completion that they mostly hold")
)

// BenchmarkHooks times all that the plugin does before a request leaves. bench/plugin.py gives the flags.
func BenchmarkHooks(b *testing.B) {
	scorer, candidates, body := benchPlugin(b), benchCandidates(b), benchCompletion(b)
	picked := &scheduling.SchedulingResult{
		PrimaryProfileName: "default",
		ProfileResults:     map[string]*scheduling.ProfileRunResult{"default": {TargetEndpoints: candidates[:1]}},
	}
	var times []time.Duration
	for b.Loop() {
		request, started := &scheduling.InferenceRequest{TargetModel: body.Model, Body: body}, time.Now()
		require.NoError(b, scorer.Produce(b.Context(), request, candidates))
		scores := scorer.Score(b.Context(), request, candidates)
		require.NoError(b, scorer.PreRequest(b.Context(), request, picked))
		times = append(times, time.Since(started))
		scorer.advisor.Ended(scorer.adviceFor(request))
		require.Greater(b, scores[candidates[0]], 0.9)
	}
	slices.Sort(times)
	b.ReportMetric(1000*times[len(times)/2].Seconds(), "median-ms")
	b.ReportMetric(1000*times[len(times)*99/100].Seconds(), "p99-ms")
}

func benchPlugin(b *testing.B) *Plugin {
	given, err := json.Marshal(map[string]string{"url": *benchURL, "timeout": "30s"})
	require.NoError(b, err)
	handle := plugin.NewEppHandle(b.Context(), nil, plugin.WithMetricsRecorder(prometheus.NewRegistry()))
	created, err := New(Type, plugin.StrictDecoder(given), handle)
	require.NoError(b, err)
	return created.(*Plugin)
}

func benchCandidates(b *testing.B) (candidates []scheduling.Endpoint) {
	for pod := range strings.SplitSeq(*benchPods, ",") {
		host, port, err := net.SplitHostPort(pod)
		require.NoError(b, err)
		candidates = append(candidates, scheduling.NewEndpoint(&datalayer.EndpointMetadata{Address: host, Port: port}, nil, nil))
	}
	return candidates
}

func benchCompletion(b *testing.B) *requesthandling.InferenceRequestBody {
	content, err := os.ReadFile(*benchBody)
	require.NoError(b, err)
	return parsed(b, openai.NewOpenAIParser(), "/v1/completions", string(content)).Body
}
