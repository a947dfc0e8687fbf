package kvindex

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
)

func portsOf(count int) []Endpoint {
	endpoints := make([]Endpoint, count)
	for i := range endpoints {
		endpoints[i] = Endpoint{Host: "h", Port: 8000 + i, RankIndex: i}
	}
	return endpoints
}

// at is a row whose cached tokens tell which it is.
func at(port, rank int) row {
	return row{Pod: fmt.Sprint("h:", port), Rank: rank, CachedTokens: 100 + rank}
}

func TestEachPortGetsItsOwnRank(t *testing.T) {
	absent := func(rank int) row { return row{Pod: "h:8000", Rank: rank} }
	standIn, waiting := row{Pod: "h:8001", State: "unknown"}, row{Pod: "h:8001", Rank: 7, State: "unknown"}
	for name, each := range map[string]struct{ rows, wanted []row }{
		"from 0":           {[]row{at(8000, 2), at(8000, 0), at(8000, 1)}, []row{at(8000, 0), at(8000, 1), at(8000, 2)}},
		"from 4":           {[]row{at(8000, 6), at(8000, 4), at(8000, 5)}, []row{at(8000, 4), at(8000, 5), at(8000, 6)}},
		"first is unheard": {[]row{at(8000, 8), at(8000, 7)}, []row{absent(6), at(8000, 7), at(8000, 8)}},
		"two are guessed":  {[]row{at(8000, 1), at(8000, 2), at(8000, 3)}, []row{at(8000, 3), at(8000, 1), at(8000, 2)}},
		"one is heard":     {[]row{at(8000, 7), standIn}, []row{absent(6), at(8000, 7), absent(8)}},
		"none is heard":    {nil, []row{absent(0), absent(1), absent(2)}},
		"split":            {[]row{at(8002, 6), at(8000, 4), standIn}, []row{at(8000, 4), absent(5), at(8002, 6)}},
		"split, no events": {[]row{at(8000, 6), waiting}, []row{at(8000, 6), waiting, absent(8)}},
	} {
		holdings, _ := findRankHoldings(ranking{PromptTokens: 200, Rows: each.rows}, portsOf(3))
		for i, endpoint := range portsOf(3) {
			require.Equal(t, each.wanted[i], holdings[endpoint].row, "%s: port %d", name, i)
		}
	}
}

func TestLaterPortsAreNamedOnlyWhileKvindexMayHavePodsForThem(t *testing.T) {
	const first, all = `"pods":["h:8000"]`, `"pods":["h:8000","h:8001"]`
	replies := make(chan string, 2)
	r := newRig(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"prompt_tokens": 100, "pods": [{"pod": "h:8000", "dp_rank": 8}%s]}`, <-replies)
	}, func(s *Settings) { s.RankPerPort = true })
	whole := `, {"pod": "h:8000", "dp_rank": 9, "cached_tokens": 32}`
	split := `, {"pod": "h:8001", "dp_rank": 9, "cached_tokens": 32}`
	for _, turn := range []struct{ replies, asked []string }{
		{[]string{whole}, []string{first}},
		{[]string{"", split}, []string{first, all}},
		{[]string{split}, []string{all}},
		{[]string{whole}, []string{all}},
		{[]string{whole}, []string{first}},
	} {
		for _, reply := range turn.replies {
			replies <- reply
		}
		require.Equal(t, 32, r.Advise(t.Context(), byIDs(), portsOf(2)).CachedTokens(portsOf(2)[1], 100))
		for _, asked := range turn.asked {
			require.Contains(t, r.nextCall(t, "/v1/score").fields, asked)
		}
	}
}
