package kvindex

import (
	"encoding/binary"
	"encoding/json"
	"maps"
	"slices"
)

const (
	jsonType   = "application/json"
	packedType = "application/vnd.kvindex.packed"
)

// API is the engine's route that a request is meant for, by kvindex's name for it.
type API string

// The kinds of request.
const (
	Chat        API = "chat"
	Completions API = "completions"
	Responses   API = "responses"
	Messages    API = "messages"
	Embeddings  API = "embeddings"
)

// keyFields keep the blocks of equal ids apart.
var keyFields = []string{"cache_salt", "lora_path", "extra_key"}

// clientTools are the types of the tools that an engine never runs itself.
var clientTools = []string{"", "function", "custom", "namespace"}

// ownFields mean something to kvindex and not to an engine, so a client's values for them are left out.
var ownFields = []string{"token_ids", "mm_items", "lora", "pods", "pod", "dp_rank", "limit", "return_token_ids", "routing_group"}

// MediaItem is an image or the like: the engine's hash of it, and where its placeholder tokens lie.
type MediaItem struct {
	ID     string `json:"id"`
	Offset int    `json:"offset"`
	Length int    `json:"length"`
}

// Prompt is what an engine is about to be asked.
type Prompt struct {
	// Model is the served name or the adapter's, after any rewrite.
	Model string
	API   API
	// Fields are the top level of the request's body. They are only read.
	Fields map[string]any
	// TokenIDs, if there are any, take the place of the prompt in Fields.
	TokenIDs []uint32
	Media    []MediaItem
	// IsBatch says that Fields hold several prompts.
	IsBatch bool
	// IsReordered says that the engine gets the keys of some objects in another order than Fields have.
	IsReordered bool
}

type body struct {
	contentType string
	content     []byte
}

// encode gives the prompt as kvindex reads it, with a route's own fields added. Ids are packed.
func (p Prompt) encode(added map[string]any) (body, error) {
	fields := make(map[string]any, len(p.Fields)+len(added)+2)
	maps.Copy(fields, p.Fields)
	for _, name := range ownFields {
		delete(fields, name)
	}
	maps.Copy(fields, added)
	fields["model"] = p.Model
	if len(p.Media) > 0 {
		fields["mm_items"] = p.Media
	}
	if p.TokenIDs == nil {
		return encodeJSON(fields)
	}
	delete(fields, "prompt")
	delete(fields, "messages")
	delete(fields, "input")
	head, err := json.Marshal(fields)
	if err != nil {
		return body{}, err
	}
	return body{packedType, appendIDs(append(head, '\n'), p.TokenIDs)}, nil
}

// tokenized is the same prompt by the ids that kvindex made of it, which are already truncated.
func (p Prompt) tokenized(ids []uint32, media []MediaItem) Prompt {
	fields := map[string]any{}
	for _, name := range keyFields {
		if value, found := p.Fields[name]; found {
			fields[name] = value
		}
	}
	return Prompt{Model: p.Model, API: p.API, Fields: fields, TokenIDs: ids, Media: media}
}

// at gives one of kvindex's routes, with the kind of request.
func (p Prompt) at(route string) string {
	if p.API == "" {
		return route
	}
	return route + "?api=" + string(p.API)
}

// isCountedBy tells whether the engine's usage counts just what kvindex has predicted. Of a batch, vLLM gives
// the cached tokens of only one prompt. Choices reuse each other's blocks, and an engine that runs a tool itself
// then runs a second prompt. For the Responses API, SGLang also says 0 if it was not told to count.
func (p Prompt) isCountedBy(usage Usage) bool {
	if p.IsBatch || p.IsReordered || (p.API == Responses && usage.CachedTokens == 0) {
		return false
	}
	var asked struct {
		N     float64
		Beams bool
		Tools []struct{ Type string }
	}
	given, err := json.Marshal(map[string]any{"n": p.Fields["n"], "beams": p.Fields["use_beam_search"], "tools": p.Fields["tools"]})
	if err != nil || json.Unmarshal(given, &asked) != nil || asked.N > 1 || asked.Beams {
		return false
	}
	return !slices.ContainsFunc(asked.Tools, func(tool struct{ Type string }) bool { return !slices.Contains(clientTools, tool.Type) })
}

func encodeJSON(value any) (body, error) {
	content, err := json.Marshal(value)
	return body{jsonType, content}, err
}

func appendIDs(head []byte, ids []uint32) []byte {
	packed := append(make([]byte, 0, len(head)+4*len(ids)), head...)
	for _, id := range ids {
		packed = binary.LittleEndian.AppendUint32(packed, id)
	}
	return packed
}
