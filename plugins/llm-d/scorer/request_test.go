package scorer

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/datalayer"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/requesthandling"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/scheduling"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requesthandling/parsers/anthropic"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requesthandling/parsers/openai"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requesthandling/parsers/vllmhttp"
	"github.com/stretchr/testify/require"

	"kvindex/plugins/llm-d/kvindex"
)

func parsed(t testing.TB, parser requesthandling.Parser, path, body string) *scheduling.InferenceRequest {
	result, err := parser.ParseRequest(t.Context(), []byte(body), map[string]string{":path": path})
	require.NoError(t, err)
	return &scheduling.InferenceRequest{TargetModel: "rewritten", Body: result.Body}
}

func TestAChatKeepsItsWholeBodyAndIgnoresEstimatedIDs(t *testing.T) {
	body := `{"model": "m", "messages": [{"role": "tool", "tool_call_id": "c", "content": "x"}], "reasoning_effort": "low"}`
	request := parsed(t, openai.NewOpenAIParser(), "/v1/chat/completions", body)
	request.Body.TokenizedRequest = requesthandling.NewTokenizedRequest([][]uint32{{1, 2}})
	prompt, ok := promptOf(request)
	require.True(t, ok)
	require.Equal(t, "rewritten", prompt.Model)
	require.Nil(t, prompt.TokenIDs)
	fields, err := json.Marshal(prompt.Fields)
	require.NoError(t, err)
	require.JSONEq(t, body, string(fields))
}

func TestThePathTellsTheKind(t *testing.T) {
	body := `{"messages": [{"role": "user", "content": "a"}], "prompt": "a", "input": "a"}`
	for path, api := range map[string]kvindex.API{
		"/v1/chat/completions": kvindex.Chat, "/v1/completions": kvindex.Completions,
		"/v1/responses": kvindex.Responses, "/v1/embeddings": kvindex.Embeddings,
		"/v1/messages?beta=true": kvindex.Messages, "/v1/messages/count_tokens": "",
	} {
		var parser requesthandling.Parser = openai.NewOpenAIParser()
		if strings.HasPrefix(path, "/v1/messages") {
			parser = anthropic.NewAnthropicParser()
		}
		prompt, ok := promptOf(parsed(t, parser, path, body))
		require.Equal(t, api, prompt.API, path)
		require.Equal(t, api != "", ok, path)
	}
}

func TestOnlyOurParserKeepsTheOrderOfAResponsesTools(t *testing.T) {
	body := `{"input":"a","tools":[{"type":"function","parameters":{"z":1.0,"a":2}}]}`
	prompt, _ := promptOf(parsed(t, Parser{openai.NewOpenAIParser()}, "/v1/responses", body))
	fields, err := json.Marshal(prompt.Fields)
	require.NoError(t, err)
	require.Equal(t, body, string(fields))
	require.False(t, prompt.IsReordered)
	prompt, _ = promptOf(parsed(t, openai.NewOpenAIParser(), "/v1/responses", body))
	require.True(t, prompt.IsReordered)
}

func TestSeveralPromptsAreABatch(t *testing.T) {
	for given, isOne := range map[string]bool{
		`"a"`: true, `["a"]`: true, `[1, 2]`: true, `[[1, 2]]`: true, `["a", "b"]`: false, `[[1], [2]]`: false,
	} {
		for path, field := range map[string]string{"/v1/completions": "prompt", "/v1/embeddings": "input"} {
			prompt, ok := promptOf(parsed(t, openai.NewOpenAIParser(), path, `{"`+field+`": `+given+`}`))
			require.True(t, ok, given)
			require.Equal(t, !isOne, prompt.IsBatch, given)
		}
	}
	_, ok := promptOf(&scheduling.InferenceRequest{})
	require.False(t, ok)
}

func TestANativeRequestGivesIDsSaltAndMediaInOrder(t *testing.T) {
	prompt, ok := promptOf(parsed(t, vllmhttp.NewVllmHTTPParser(), "/inference/v1/generate", `{
		"token_ids": [5, 6, 7], "cache_salt": "s", "sampling_params": {"n": 2, "seed": 1, "extra_args": {"a": "b"}}, "features": {
			"mm_hashes": {"image": ["cat"], "audio": ["purr"]},
			"mm_placeholders": {"image": [{"offset": 2, "length": 1}, {"offset": 9}], "audio": [{"offset": 0, "length": 2}]}}}`))
	require.True(t, ok)
	require.Equal(t, kvindex.Prompt{
		Model:    "rewritten",
		API:      kvindex.Completions,
		Fields:   map[string]any{"cache_salt": "s", "n": json.Number("2"), "vllm_xargs": map[string]any{"a": "b"}},
		TokenIDs: []uint32{5, 6, 7},
		Media:    []kvindex.MediaItem{{ID: "purr", Offset: 0, Length: 2}, {ID: "cat", Offset: 2, Length: 1}},
	}, prompt)
}

func TestHoldersAreThePrefillerAndTheDecoderButNoEncoderOrFallback(t *testing.T) {
	picks := func(hosts ...string) *scheduling.ProfileRunResult {
		result := &scheduling.ProfileRunResult{}
		for _, host := range hosts {
			metadata := &datalayer.EndpointMetadata{Address: host, Port: "8001", RankIndex: 1}
			result.TargetEndpoints = append(result.TargetEndpoints, scheduling.NewEndpoint(metadata, nil, nil))
		}
		return result
	}
	p, d := kvindex.Endpoint{Host: "p", Port: 8001, RankIndex: 1}, kvindex.Endpoint{Host: "d", Port: 8001, RankIndex: 1}
	result := &scheduling.SchedulingResult{PrimaryProfileName: "decode", ProfileResults: map[string]*scheduling.ProfileRunResult{
		"encode": picks("e"), "prefill": picks("p"), "decode": picks("d", "fallback"),
	}}
	require.Equal(t, []kvindex.Endpoint{p, d}, holdersOf(result, "prefill"))
	require.Equal(t, []kvindex.Endpoint{d}, holdersOf(result, "did not run"))
	require.Equal(t, []kvindex.Endpoint{d}, holdersOf(result, "decode"))
	require.Empty(t, holdersOf(nil, "prefill"))
}
