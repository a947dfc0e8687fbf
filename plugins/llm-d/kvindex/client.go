package kvindex

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"time"
)

// row is what one data-parallel rank of one pod would reuse.
type row struct {
	Pod           string  `json:"pod"`
	Rank          int     `json:"dp_rank"`
	Score         float64 `json:"score"`
	CachedTokens  int     `json:"cached_tokens"`
	ClaimedTokens int     `json:"claimed_tokens"`
	State         string  `json:"state"`
	Exact         bool    `json:"exact"`
}

type warning struct {
	Code string `json:"code"`
}

// requestWarnings are those with which the request itself may be why a row is not exact.
var requestWarnings = []string{"approximate", "tokenizer_unverified", "tokenizer_drift"}

type ranking struct {
	// PromptTokens is 0 if the text could not be tokenized.
	PromptTokens int         `json:"prompt_tokens"`
	Rows         []row       `json:"pods"`
	TokenIDs     []uint32    `json:"token_ids"`
	Media        []MediaItem `json:"mm_items"`
	Warnings     []warning   `json:"warnings"`
}

func (r ranking) mayDoubtRequest() bool {
	return slices.ContainsFunc(r.Warnings, func(w warning) bool { return slices.Contains(requestWarnings, w.Code) })
}

// isSound tells a ranking from other JSON, and from counts that no caller could use.
func (r ranking) isSound() bool {
	isNegative := func(held row) bool { return held.Score < 0 || held.CachedTokens < 0 || held.ClaimedTokens < 0 }
	return r.Rows != nil && r.PromptTokens >= 0 && !slices.ContainsFunc(r.Rows, isNegative)
}

type feedback struct {
	Model                  string `json:"model"`
	Pod                    string `json:"pod"`
	Rank                   int    `json:"dp_rank"`
	PredictedPromptTokens  int    `json:"predicted_prompt_tokens"`
	PredictedCachedTokens  int    `json:"predicted_cached_tokens"`
	PredictedClaimedTokens int    `json:"predicted_claimed_tokens"`
	PromptTokens           int    `json:"prompt_tokens"`
	CachedTokens           int    `json:"cached_tokens"`
}

// client speaks kvindex's HTTP API. It uses no proxy and follows no redirect, since it carries prompts and a key.
type client struct {
	baseURL string
	apiKey  string
	// Scores have connections of their own. So none waits for a new one while a claim uses the last,
	// and kvindex can skip parsing a head that is like the one before it.
	scoring, background *connections
}

func newClient(settings Settings) (*client, error) {
	baseURL, urlErr := settings.baseURL()
	apiKey, keyErr := settings.apiKey()
	tlsConfig, tlsErr := settings.tlsConfig()
	if err := errors.Join(urlErr, keyErr, tlsErr); err != nil {
		return nil, err
	}
	server, err := url.Parse(baseURL)
	if err != nil {
		return nil, err
	}
	return &client{baseURL, apiKey, newConnections(server, tlsConfig), newConnections(server, tlsConfig)}, nil
}

func (c *client) close() {
	c.scoring.close()
	c.background.close()
}

func (c *client) score(ctx context.Context, prompt Prompt, pods []string, returnIDs bool) (ranking, error) {
	request, err := prompt.encode(map[string]any{"pods": pods, "return_token_ids": returnIDs})
	if err != nil {
		return ranking{}, errUnsupported
	}
	reply, err := c.call(ctx, c.scoring, http.MethodPost, prompt.at("/v1/score"), request)
	if err != nil {
		return ranking{}, err
	}
	var ranked ranking
	if json.Unmarshal(reply, &ranked) != nil || !ranked.isSound() {
		return ranking{}, errBadReply
	}
	return ranked, nil
}

// claim returns the claim's id.
func (c *client) claim(ctx context.Context, prompt Prompt, pod string, rank int, hold time.Duration) (string, error) {
	request, err := prompt.encode(map[string]any{"pod": pod, "dp_rank": rank, "hold_seconds": hold.Seconds()})
	if err != nil {
		return "", err
	}
	reply, err := c.post(ctx, prompt.at("/v1/claims"), request)
	if err != nil {
		return "", err
	}
	var claimed struct {
		ID string `json:"claim_id"`
	}
	if json.Unmarshal(reply, &claimed) != nil {
		return "", errBadReply
	}
	return claimed.ID, nil
}

func (c *client) release(ctx context.Context, id string) error {
	_, err := c.call(ctx, c.background, http.MethodDelete, "/v1/claims/"+url.PathEscape(id), body{})
	return err
}

func (c *client) report(ctx context.Context, observed feedback) error {
	request, err := encodeJSON(observed)
	if err == nil {
		_, err = c.post(ctx, "/v1/feedback", request)
	}
	return err
}

func (c *client) post(ctx context.Context, route string, sent body) ([]byte, error) {
	return c.call(ctx, c.background, http.MethodPost, route, sent)
}

func (c *client) call(ctx context.Context, over *connections, method, route string, sent body) ([]byte, error) {
	request, err := http.NewRequest(method, c.baseURL+route, bytes.NewReader(sent.content))
	if err != nil {
		return nil, err
	}
	if sent.contentType != "" {
		request.Header.Set("Content-Type", sent.contentType)
	}
	if c.apiKey != "" {
		request.Header.Set("Authorization", "Bearer "+c.apiKey)
	}
	status, reply, err := over.exchange(ctx, request)
	if err != nil {
		return nil, err
	}
	if status != http.StatusOK {
		return nil, refusal(status, reply)
	}
	return reply, nil
}
