package kvindex

import "sync"

// hold is one claim of a running request. The request may end before kvindex has answered the claim.
type hold struct {
	mutex   sync.Mutex
	id      string
	isEnded bool
}

// confirm notes the claim's id, and tells whether the claim must be released at once.
func (h *hold) confirm(id string) (isEnded bool) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	if !h.isEnded {
		h.id = id
	}
	return h.isEnded
}

// end returns the id to release. That is empty if none has come yet, or if it has been returned before.
func (h *hold) end() (id string) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	id, h.id, h.isEnded = h.id, "", true
	return id
}

// holds are a request's claims: on the pod that answers it, and on another that only computes its prompt.
type holds struct {
	answering, prefilling hold
}
