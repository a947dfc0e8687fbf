package scorer

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/requesthandling"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/scheduling"

	"kvindex/plugins/llm-d/kvindex"
)

// promptOf is false for a batch of prompts, and for an API that kvindex cannot tokenize.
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
		return prompt, prompt.Fields != nil
	case body.Completions != nil:
		return withCompletion(prompt, body.Completions.Prompt)
	case body.Generate != nil:
		return withGeneration(prompt, body.Generate)
	default:
		return prompt, false
	}
}

func withCompletion(prompt kvindex.Prompt, given requesthandling.Prompt) (kvindex.Prompt, bool) {
	if len(given.TokenIDs) == 1 {
		prompt.TokenIDs = given.TokenIDs[0]
	} else if prompt.Fields == nil { // A gRPC request.
		prompt.Fields = map[string]any{"prompt": given.PlainText()}
	}
	return prompt, len(given.TokenIDs) <= 1 && len(given.Strings) <= 1
}

// withGeneration reads an engine's native route, whose other fields are not OpenAI's.
func withGeneration(prompt kvindex.Prompt, given *requesthandling.GenerateRequest) (kvindex.Prompt, bool) {
	prompt.Fields = map[string]any{}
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
