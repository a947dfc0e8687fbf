package scorer

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/requesthandling"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/scheduling"

	"kvindex/plugins/llm-d/kvindex"
)

// nativeFields and samplingFields are those of an engine's native route that change a hit.
var (
	nativeFields   = []string{"lora_path", "extra_key", "session_params", "kv_transfer_params"}
	samplingFields = []string{"n", "prompt_logprobs"}
)

// promptOf is false for an API that kvindex cannot tokenize. llm-d has told the API from the request's path.
//
// It reads the whole payload, since llm-d's typed requests lose fields that chat templates use. It leaves
// TokenizedRequest alone, which by default holds made-up ids.
func promptOf(request *scheduling.InferenceRequest) (kvindex.Prompt, bool) {
	prompt, body := kvindex.Prompt{Model: request.TargetModel}, request.Body
	if body == nil {
		return prompt, false
	}
	if body.Payload != nil {
		prompt.Fields, _ = body.Payload.AsMap()
	}
	switch {
	case body.ChatCompletions != nil:
		prompt.API = kvindex.Chat
	case body.Messages != nil:
		prompt.API = kvindex.Messages
	case body.Responses != nil:
		// Without our parser the tools are Go maps. The engine gets those too only if llm-d has changed the body.
		tools, _ := prompt.Fields["tools"].([]any)
		prompt.API, prompt.IsReordered = kvindex.Responses, len(tools) > 0 && !body.Mutated
	case body.Completions != nil:
		prompt.API = kvindex.Completions
		return withInput(prompt, "prompt", body.Completions.Prompt), true
	case body.Embeddings != nil:
		prompt.API = kvindex.Embeddings
		return withInput(prompt, "input", requesthandling.Prompt(body.Embeddings.Input)), true
	case body.Generate != nil:
		prompt.API = kvindex.Completions
		return withGeneration(prompt, body.Generate)
	default:
		return prompt, false
	}
	return prompt, prompt.Fields != nil
}

// withInput reads a field that holds a text, token ids, or a batch of either.
func withInput(prompt kvindex.Prompt, field string, given requesthandling.Prompt) kvindex.Prompt {
	prompt.IsBatch = len(given.TokenIDs) > 1 || len(given.Strings) > 1
	switch {
	case len(given.TokenIDs) == 1:
		prompt.TokenIDs = given.TokenIDs[0]
	case prompt.Fields != nil: // Only a gRPC request has none.
	case len(given.TokenIDs) > 0:
		prompt.Fields = map[string]any{field: given.TokenIDs}
	case len(given.Strings) > 0:
		prompt.Fields = map[string]any{field: given.Strings}
	default:
		prompt.Fields = map[string]any{field: given.Raw}
	}
	return prompt
}

// withGeneration reads an engine's native route, whose other fields are not OpenAI's.
func withGeneration(prompt kvindex.Prompt, given *requesthandling.GenerateRequest) (kvindex.Prompt, bool) {
	payload := prompt.Fields
	sampling, _ := payload["sampling_params"].(map[string]any)
	prompt.Fields = map[string]any{}
	copyFields(prompt.Fields, payload, nativeFields)
	copyFields(prompt.Fields, sampling, samplingFields)
	if extra, found := sampling["extra_args"]; found {
		prompt.Fields["vllm_xargs"] = extra
	}
	if given.CacheSalt != "" {
		prompt.Fields["cache_salt"] = given.CacheSalt
	}
	if len(given.TokenIDs) == 0 {
		prompt.Fields["prompt"] = given.Text
		return prompt, given.Text != ""
	}
	prompt.TokenIDs, prompt.Media = given.TokenIDs, mediaOf(given)
	return prompt, true
}

func copyFields(to, from map[string]any, names []string) {
	for _, name := range names {
		if value, found := from[name]; found {
			to[name] = value
		}
	}
}

func mediaOf(given *requesthandling.GenerateRequest) []kvindex.MediaItem {
	if given.Features == nil {
		return nil
	}
	var media []kvindex.MediaItem
	for modality, places := range given.Features.MMPlaceholders {
		hashes := given.Features.MMHashes[modality]
		for i, place := range places[:min(len(places), len(hashes))] {
			media = append(media, kvindex.MediaItem{ID: hashes[i], Offset: place.Offset, Length: place.Length})
		}
	}
	slices.SortFunc(media, func(a, b kvindex.MediaItem) int { return cmp.Compare(a.Offset, b.Offset) })
	return media
}

func endpointOf(candidate scheduling.Endpoint) kvindex.Endpoint {
	metadata := candidate.GetMetadata()
	port, _ := strconv.Atoi(metadata.Port) // Discovery has checked it.
	return kvindex.Endpoint{Host: metadata.Address, Port: port, RankIndex: metadata.RankIndex}
}

// holdersOf gives the endpoints whose caches the prompt will enter: the one that prefills it, and then
// the one that decodes, if that is another. An encoder holds no KV cache.
func holdersOf(result *scheduling.SchedulingResult, prefillProfile string) []kvindex.Endpoint {
	if result == nil {
		return nil
	}
	var holders []kvindex.Endpoint
	for _, picked := range []scheduling.Endpoint{result.ProfileResults[prefillProfile].FirstEndpoint(), result.PrimaryEndpoint()} {
		if picked != nil {
			holders = append(holders, endpointOf(picked))
		}
	}
	return slices.Compact(holders)
}
