package kvindex

import (
	"net"
	"strconv"

	"github.com/cespare/xxhash/v2"
)

const (
	// burstTokens is how many new tokens two prompts must share to prefer the same pod.
	burstTokens = 64
	// tieWeight is less than one token is worth in the longest prompt.
	tieWeight = 1e-9
)

// Endpoint is a place that a request can be sent to.
type Endpoint struct {
	Host string
	Port int
	// RankIndex is the port's position among its pod's.
	RankIndex int
}

// name is kvindex's name for a pod at the endpoint.
func (e Endpoint) name() string { return net.JoinHostPort(e.Host, strconv.Itoa(e.Port)) }

// first is the first endpoint of the same Kubernetes pod.
func (e Endpoint) first() Endpoint { return Endpoint{Host: e.Host, Port: e.Port - e.RankIndex} }

// holding is the best of the ranks behind an endpoint.
type holding struct {
	row
	// worth is the score with claims counted, in [0, 1].
	worth float64
	// ranksDiffer says that the cached tokens depend on which rank the engine picks.
	ranksDiffer bool
}

// Advice is what kvindex said about one request. Only its holds change. The zero value knows nothing,
// and so scores all endpoints equally.
type Advice struct {
	// asked is the prompt as it came, and prompt is the same by its ids, if they are known.
	asked, prompt Prompt
	// mayDoubtRequest says that a row may be inexact for a cause that lies in the request.
	mayDoubtRequest bool
	promptTokens    int
	holdings        map[Endpoint]holding
	// scores is nil in shadow mode.
	scores map[Endpoint]float64
	holds  *holds
}

// Score is in [0, 1].
func (a Advice) Score(endpoint Endpoint) float64 { return a.scores[endpoint] }

// CachedTokens is how much of the prompt the endpoint holds, without claims, for a scheduler that takes
// the prompt to have promptTokens tokens. It may have only an estimate of that.
func (a Advice) CachedTokens(endpoint Endpoint, promptTokens int) int {
	if a.scores == nil {
		return 0
	}
	return a.holdings[endpoint].CachedTokens * promptTokens / a.promptTokens
}

// findHoldings gives each endpoint the best rank of the pod that has its name.
func findHoldings(ranked ranking, endpoints []Endpoint) map[Endpoint]holding {
	rowsOf := ranked.rowsByPod(len(endpoints))
	holdings := make(map[Endpoint]holding, len(endpoints))
	for _, endpoint := range endpoints {
		if rows := rowsOf[endpoint.name()]; len(rows) > 0 {
			holdings[endpoint] = mergeRanks(rows, ranked.PromptTokens)
		}
	}
	return holdings
}

func (r ranking) rowsByPod(pods int) map[string][]row {
	rowsOf := make(map[string][]row, pods)
	for _, held := range r.Rows {
		rowsOf[held.Pod] = append(rowsOf[held.Pod], held)
	}
	return rowsOf
}

func holdingOf(r row, promptTokens int) holding {
	return holding{row: r, worth: min(1, r.Score+float64(r.ClaimedTokens)/float64(promptTokens))}
}

func mergeRanks(rows []row, promptTokens int) holding {
	best, ranksDiffer := holdingOf(rows[0], promptTokens), false
	for _, r := range rows[1:] {
		ranksDiffer = ranksDiffer || r.CachedTokens != rows[0].CachedTokens || r.ClaimedTokens != rows[0].ClaimedTokens
		if other := holdingOf(r, promptTokens); other.worth > best.worth {
			best = other
		}
	}
	best.ranksDiffer = ranksDiffer
	return best
}

// steer turns holdings into scores.
//
// Requests that are scored at the same moment cannot see each other's claims. So ties are broken by a hash
// of the endpoint and of the first tokens that no pod has. Prompts that go on alike from there prefer the
// same endpoint, in every replica, and prompts that share only a cached system prompt spread out.
func steer(holdings map[Endpoint]holding, ids []uint32) map[Endpoint]float64 {
	known := 0
	for _, held := range holdings {
		known = max(known, held.CachedTokens+held.ClaimedTokens)
	}
	var firstNew []byte
	if known+burstTokens <= len(ids) {
		firstNew = appendIDs(nil, ids[known:known+burstTokens])
	}
	scores := make(map[Endpoint]float64, len(holdings))
	for endpoint, held := range holdings {
		scores[endpoint] = held.worth
		if firstNew != nil {
			scores[endpoint] = min(1, held.worth+tieWeight*preference(firstNew, endpoint))
		}
	}
	return scores
}

// preference is in [0, 1].
func preference(tokens []byte, endpoint Endpoint) float64 {
	return float64(xxhash.Sum64String(string(tokens)+endpoint.name())) / (1 << 64)
}
