package kvindex

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/sony/gobreaker/v2"
)

// outcome is how a call to kvindex ended. It labels a metric.
type outcome string

const (
	succeeded    outcome = "ok"
	timedOut     outcome = "timeout"
	unreachable  outcome = "unreachable"
	paused       outcome = "paused"
	canceled     outcome = "canceled"
	unauthorized outcome = "unauthorized"
	refused      outcome = "refused"
	unavailable  outcome = "unavailable"
	badReply     outcome = "bad_reply"
	unknownPod   outcome = "unknown_pod"
	unsupported  outcome = "unsupported"
	dropped      outcome = "dropped"
)

var outcomes = []outcome{
	succeeded, timedOut, unreachable, paused, canceled, unauthorized,
	refused, unavailable, badReply, unknownPod, unsupported, dropped,
}

// failure is safe to log. kvindex's messages and a JSON decoder's may quote the prompt, so it has neither.
type failure struct {
	outcome outcome
	detail  string
}

func (f failure) Error() string { return f.detail }

var (
	errUnsupported = failure{unsupported, "the request is not one completion or chat prompt"}
	errBadReply    = failure{badReply, "the reply is not kvindex's; check the url"}
	errQueueFull   = failure{dropped, "too many calls are waiting to be sent"}
)

func refusal(status int, reply []byte) failure {
	var parsed struct {
		Error struct {
			Code string `json:"code"`
		} `json:"error"`
	}
	_ = json.Unmarshal(reply, &parsed) // A proxy's error page has no code.
	detail := fmt.Sprintf("status %d, code %.40q", status, parsed.Error.Code)
	switch {
	case parsed.Error.Code == string(unknownPod):
		return failure{unknownPod, detail}
	case status == http.StatusUnauthorized:
		return failure{unauthorized, detail}
	case status == http.StatusTooManyRequests || status >= http.StatusInternalServerError:
		return failure{unavailable, detail}
	default:
		return failure{refused, detail}
	}
}

func outcomeOf(err error) outcome {
	var known failure
	switch {
	case err == nil:
		return succeeded
	case errors.As(err, &known):
		return known.outcome
	case errors.Is(err, gobreaker.ErrOpenState), errors.Is(err, gobreaker.ErrTooManyRequests):
		return paused
	case errors.Is(err, context.DeadlineExceeded):
		return timedOut
	case errors.Is(err, context.Canceled):
		return canceled
	default:
		return unreachable
	}
}
