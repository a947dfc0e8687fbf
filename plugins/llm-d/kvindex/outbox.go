package kvindex

import (
	"context"
	"time"
)

const outboxCapacity = 1024

// outbox makes calls that no request waits for.
type outbox struct {
	waiting chan func()
	ctx     context.Context
	timeout time.Duration
	record  func(error)
}

// newOutbox starts workers that run until ctx ends. record learns how each call ended.
func newOutbox(ctx context.Context, workers int, timeout time.Duration, record func(error)) *outbox {
	box := &outbox{waiting: make(chan func(), outboxCapacity), ctx: ctx, timeout: timeout, record: record}
	for range workers {
		go box.work()
	}
	return box
}

// send never blocks. A call that finds the queue full is dropped.
func (o *outbox) send(call func(context.Context) error) {
	deadline := time.Now().Add(o.timeout)
	job := func() {
		ctx, cancel := context.WithDeadline(o.ctx, deadline)
		defer cancel()
		o.record(call(ctx))
	}
	select {
	case o.waiting <- job:
	default:
		o.record(errQueueFull)
	}
}

func (o *outbox) work() {
	for {
		select {
		case job := <-o.waiting:
			job()
		case <-o.ctx.Done():
			return
		}
	}
}
