// Package scorer fits a kvindex.Advisor to llm-d's plugin interfaces.
package scorer

import (
	"context"
	"encoding/json"
	"time"

	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/datalayer"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/plugin"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/requestcontrol"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/scheduling"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/datalayer/attribute/prefix"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requestcontrol/dataproducer/tokenizer"
	"github.com/prometheus/client_golang/prometheus"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"kvindex/plugins/llm-d/kvindex"
)

// Type names the plugin in an EndpointPickerConfig.
const Type = "kvindex-scorer"

var (
	_ scheduling.Scorer                    = (*Plugin)(nil)
	_ plugin.ConsumerPlugin                = (*Plugin)(nil)
	_ requestcontrol.DataProducer          = (*Plugin)(nil)
	_ requestcontrol.TimeoutAwareProducer  = (*Plugin)(nil)
	_ requestcontrol.PreRequest            = (*Plugin)(nil)
	_ requestcontrol.ResponseBodyProcessor = (*Plugin)(nil)
)

type parameters struct {
	kvindex.Settings
	PrefillProfile string `json:"prefillProfile"`
}

// Plugin asks kvindex once for each request, before any profile runs, and keeps the advice on the request.
type Plugin struct {
	name           plugin.TypedName
	advisor        *kvindex.Advisor
	prefillProfile string
	adviceKey      plugin.DataKey
	matchKey       plugin.DataKey
}

// Register makes Type and ParserType known to llm-d. Call it before the runner starts.
func Register() {
	plugin.Register(Type, plugin.StabilityBeta, New)
	plugin.Register(ParserType, plugin.StabilityBeta, NewParser)
}

// New is the plugin's factory.
func New(name string, given *json.Decoder, handle plugin.Handle) (plugin.Plugin, error) {
	params := parameters{Settings: kvindex.DefaultSettings(), PrefillProfile: "prefill"}
	if given != nil {
		if err := given.Decode(&params); err != nil {
			return nil, err
		}
	}
	ctx := handle.Context()
	registry := prometheus.WrapRegistererWith(prometheus.Labels{"plugin": name}, handle.Metrics())
	advisor, err := kvindex.NewAdvisor(ctx, params.Settings, registry, log.FromContext(ctx).WithName(name))
	if err != nil {
		return nil, err
	}
	return &Plugin{
		name:           plugin.TypedName{Type: Type, Name: name},
		advisor:        advisor,
		prefillProfile: params.PrefillProfile,
		adviceKey:      plugin.NewDataKey("kvindex-advice", name),
		matchKey:       prefix.PrefixCacheMatchInfoDataKey.WithNonEmptyProducerName(name),
	}, nil
}

func (p *Plugin) TypedName() plugin.TypedName { return p.name }

func (p *Plugin) Category() scheduling.ScorerCategory { return scheduling.Affinity }

func (p *Plugin) Produces() map[plugin.DataKey]any {
	return map[plugin.DataKey]any{p.adviceKey: kvindex.Advice{}, p.matchKey: prefix.PrefixCacheMatchInfo{}}
}

// Consumes puts the plugin after llm-d's token producer, if there is one, whose count publishMatches needs.
func (p *Plugin) Consumes() plugin.DataDependencies {
	return plugin.DataDependencies{
		Optional: map[plugin.DataKey]any{tokenizer.TokenizedPromptDataKey: scheduling.TokenizedRequest{}},
	}
}

// ProduceTimeout is longer than our own, since llm-d skips the later producers when one runs out of time.
func (p *Plugin) ProduceTimeout() time.Duration { return p.advisor.Timeout() + time.Second }

// Produce asks about the candidates of all profiles at once.
func (p *Plugin) Produce(ctx context.Context, request *scheduling.InferenceRequest, candidates []scheduling.Endpoint) error {
	var advice kvindex.Advice
	if prompt, ok := promptOf(request); ok {
		endpoints := make([]kvindex.Endpoint, len(candidates))
		for i, candidate := range candidates {
			endpoints[i] = endpointOf(candidate)
		}
		advice = p.advisor.Advise(ctx, prompt, endpoints)
	} else {
		p.advisor.Unsupported()
	}
	request.PutAttribute(p.adviceKey, advice)
	if request.Body != nil {
		p.publishMatches(advice, candidates, request.Body.TokenizedRequest.TokenCount())
	}
	return nil
}

// publishMatches serves llm-d's plugins that read prefix matches, such as the one that decides on a remote
// prefill. They subtract from llm-d's own count of the prompt, so matches are scaled to it, in blocks of 1.
func (p *Plugin) publishMatches(advice kvindex.Advice, candidates []scheduling.Endpoint, promptTokens int) {
	for _, candidate := range candidates {
		cached := advice.CachedTokens(endpointOf(candidate), promptTokens)
		candidate.Put(p.matchKey, prefix.NewPrefixCacheMatchInfo(cached, promptTokens, 1))
	}
}

func (p *Plugin) Score(_ context.Context, request *scheduling.InferenceRequest, candidates []scheduling.Endpoint) map[scheduling.Endpoint]float64 {
	advice := p.adviceFor(request)
	scores := make(map[scheduling.Endpoint]float64, len(candidates))
	for _, candidate := range candidates {
		scores[candidate] = advice.Score(endpointOf(candidate))
	}
	return scores
}

// PreRequest is the first hook after the pick, so claims leave before the request does.
func (p *Plugin) PreRequest(_ context.Context, request *scheduling.InferenceRequest, result *scheduling.SchedulingResult) error {
	p.advisor.Routed(p.adviceFor(request), holdersOf(result, p.prefillProfile))
	return nil
}

// ResponseBody ends the claims. llm-d also calls it, as the stream's end, if the request fails or its client
// leaves. It then reports on the pod that prefilled: llm-d's sidecar puts that pod's cached tokens in the usage.
func (p *Plugin) ResponseBody(_ context.Context, request *scheduling.InferenceRequest, response *requestcontrol.Response, _ *datalayer.EndpointMetadata) {
	if request == nil {
		return
	}
	if !response.EndOfStream {
		if response.StartOfStream {
			p.advisor.Prefilled(p.adviceFor(request))
		}
		return
	}
	p.advisor.Ended(p.adviceFor(request))
	details := response.Usage.PromptTokenDetails
	if holders := holdersOf(request.SchedulingResult, p.prefillProfile); details != nil && len(holders) > 0 {
		usage := kvindex.Usage{PromptTokens: response.Usage.PromptTokens, CachedTokens: details.CachedTokens}
		p.advisor.Served(p.adviceFor(request), holders[0], usage)
	}
}

func (p *Plugin) adviceFor(request *scheduling.InferenceRequest) kvindex.Advice {
	advice, _ := scheduling.ReadRequestAttribute[kvindex.Advice](request, p.adviceKey)
	return advice
}
