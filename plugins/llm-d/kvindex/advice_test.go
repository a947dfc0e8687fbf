package kvindex

import (
	"cmp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

var threeRanks = ranking{PromptTokens: 100, Rows: []row{
	{Pod: "[fd00::1]:8000", Rank: 1, Score: 0.48, CachedTokens: 48},
	{Pod: "[fd00::1]:8000", Rank: 2, Score: 0.16, CachedTokens: 16, ClaimedTokens: 64},
	{Pod: "[fd00::1]:8000", Rank: 0},
}}

func TestAPodGetsItsBestRankWithClaimsCounted(t *testing.T) {
	endpoint := Endpoint{Host: "fd00::1", Port: 8000}
	held := findHoldings(threeRanks, []Endpoint{endpoint})[endpoint]
	require.Equal(t, holding{row: threeRanks.Rows[1], worth: 0.8, ranksDiffer: true}, held)
}

func TestAScoreIsAtMostOne(t *testing.T) {
	held := holdingOf(row{Score: 0.9, ClaimedTokens: 50}, 100)
	require.Equal(t, 1.0, steer(map[Endpoint]holding{podA: held}, idsFrom(0, 1000))[podA])
}

func TestTiesFollowTheFirstNewTokensAndNeverBeatAMatch(t *testing.T) {
	const system = 256
	holdings, endpoints := map[Endpoint]holding{}, []Endpoint{}
	for port := range 4 {
		endpoints = append(endpoints, Endpoint{Host: "10.0.0.1", Port: port})
		holdings[endpoints[port]] = holding{row: row{CachedTokens: system}, worth: 0.5}
	}
	winner := func(document, question uint32) Endpoint {
		scores := steer(holdings, slices.Concat(idsFrom(0, system), idsFrom(document, burstTokens), idsFrom(question, 9)))
		return slices.MaxFunc(endpoints, func(a, b Endpoint) int { return cmp.Compare(scores[a], scores[b]) })
	}

	wins := map[Endpoint]int{}
	for document := range uint32(400) {
		require.Equal(t, winner(document, 1), winner(document, 2))
		wins[winner(document, 1)]++
	}
	for _, endpoint := range endpoints {
		require.InDelta(t, 100, wins[endpoint], 30)
	}

	holdings[endpoints[2]] = holding{worth: 0.5 + 1.0/(4<<20)}
	for document := range uint32(50) {
		require.Equal(t, endpoints[2], winner(document, 1))
	}
}
