package kvindex

import (
	"encoding/binary"
	"encoding/json"
	"maps"
)

const (
	jsonType   = "application/json"
	packedType = "application/vnd.kvindex.packed"
)

// ownFields mean something to kvindex and not to an engine, so a client's values for them are left out.
var ownFields = []string{"token_ids", "mm_items", "lora", "pods", "pod", "dp_rank", "limit", "return_token_ids"}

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
	// Fields are the top level of the OpenAI body. They are only read.
	Fields map[string]any
	// TokenIDs, if there are any, take the place of the prompt in Fields.
	TokenIDs []uint32
	Media    []MediaItem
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
	head, err := json.Marshal(fields)
	if err != nil {
		return body{}, err
	}
	return body{packedType, appendIDs(append(head, '\n'), p.TokenIDs)}, nil
}

// tokenized is the same prompt by the ids that kvindex made of it, which are already truncated.
func (p Prompt) tokenized(ids []uint32, media []MediaItem) Prompt {
	return Prompt{Model: p.Model, Fields: map[string]any{"cache_salt": p.Fields["cache_salt"]}, TokenIDs: ids, Media: media}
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
