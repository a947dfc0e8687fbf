package scorer

import (
	"context"
	"encoding/json"

	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/plugin"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/requesthandling"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requesthandling/parsers/openai"
	parserutil "github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requesthandling/parsers/util"
)

// ParserType names the Parser in an EndpointPickerConfig.
const ParserType = "kvindex-openai-parser"

// Parser is llm-d's OpenAI parser, but keeps a Responses body as it came, as llm-d does with a chat.
// llm-d's own makes Go maps of it, which lose the order in which a template prints a tool's schema.
type Parser struct{ *openai.OpenAIParser }

// NewParser is the Parser's factory.
func NewParser(name string, _ *json.Decoder, _ plugin.Handle) (plugin.Plugin, error) {
	return Parser{openai.NewOpenAIParser().WithName(name)}, nil
}

func (p Parser) ParseRequest(ctx context.Context, body []byte, headers map[string]string) (*requesthandling.ParseResult, error) {
	result, err := p.OpenAIParser.ParseRequest(ctx, body, headers)
	if err != nil || result.Body.Responses == nil {
		return result, err
	}
	fields, err := parserutil.UnmarshalEnvelope(body)
	if err != nil {
		return nil, err
	}
	decoded, _ := result.Body.Payload.AsMap()
	copyFields(fields, decoded, []string{"reasoning", "tool_choice"}) // llm-d's other plugins look into these.
	result.Body.Payload, result.Body.RawBody = requesthandling.PayloadMap(fields), body
	return result, nil
}
