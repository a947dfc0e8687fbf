package kvindex

// portedPod is a Kubernetes pod with a port for each rank. kvindex knows it either as one pod with several
// ranks, named after its first port, or as a pod for each port. Ranks are numbered across all the pods of
// an engine, so the ports 8000 to 8007 may have the ranks 8 to 15.
type portedPod struct {
	name string
	// rows are those under that name.
	rows  []row
	ports int
	// isSplit says that kvindex has a pod for one of its later ports.
	isSplit bool
}

// rowAt is the row of one of its ports.
//
// A rank that has yet to publish may be missing, or be listed by its place in the pod if its engine cannot
// tell its number. While that may be so, the engine's pods are taken to have equally many ranks.
func (p *portedPod) rowAt(rankIndex int) row {
	lowest, count := 0, max(p.ports, len(p.rows))
	for i, r := range p.rows {
		if i == 0 || r.Rank < lowest {
			lowest = r.Rank
		}
	}
	first := lowest - lowest%count
	if p.isSplit || (len(p.rows) == count && lowest >= count) {
		first = lowest
	}
	for _, r := range p.rows {
		if (r.Rank-first)%count == rankIndex {
			return r
		}
	}
	return row{Pod: p.name, Rank: first + rankIndex}
}

// findRankHoldings gives each endpoint its own rank. It also says whether kvindex may have a pod for a later
// port, which it shows only if it is asked for that port by name.
func findRankHoldings(ranked ranking, endpoints []Endpoint) (holdings map[Endpoint]holding, maySplit bool) {
	rowsOf := ranked.rowsByPod(len(endpoints))
	holdings = make(map[Endpoint]holding, len(endpoints))
	pods := map[Endpoint]*portedPod{}
	for _, endpoint := range endpoints {
		first := endpoint.first()
		pod := pods[first]
		if pod == nil {
			name := first.name()
			pod = &portedPod{name: name, rows: rowsOf[name]}
			pods[first] = pod
		}
		pod.ports = max(pod.ports, endpoint.RankIndex+1)
		if endpoint.RankIndex > 0 && len(pod.rows) < 2 {
			maySplit = true
			if own := rowsOf[endpoint.name()]; len(own) > 0 && !own[0].isStandIn() {
				holdings[endpoint], pod.isSplit = mergeRanks(own, ranked.PromptTokens), true
			}
		}
	}
	for _, endpoint := range endpoints {
		if _, found := holdings[endpoint]; !found {
			holdings[endpoint] = holdingOf(pods[endpoint.first()].rowAt(endpoint.RankIndex), ranked.PromptTokens)
		}
	}
	return holdings, maySplit
}

// isStandIn says whether the row is what kvindex gives for a name that it does not know.
func (r row) isStandIn() bool { return r == row{Pod: r.Pod, State: "unknown"} }
