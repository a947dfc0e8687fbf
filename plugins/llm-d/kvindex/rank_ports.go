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

// firstRank is the rank of its first port. If kvindex has not yet heard of every rank, the engine's pods
// are taken to have equally many.
func (p *portedPod) firstRank() int {
	if len(p.rows) == 0 {
		return 0
	}
	lowest := p.rows[0].Rank
	for _, r := range p.rows {
		lowest = min(lowest, r.Rank)
	}
	if p.isSplit || len(p.rows) >= p.ports {
		return lowest
	}
	return lowest - lowest%p.ports
}

func (p *portedPod) rowAt(rankIndex int) row {
	rank := p.firstRank() + rankIndex
	for _, r := range p.rows {
		if r.Rank == rank {
			return r
		}
	}
	return row{Pod: p.name, Rank: rank}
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
