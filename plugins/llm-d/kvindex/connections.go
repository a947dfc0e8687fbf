package kvindex

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/url"
	"sync"
	"syscall"
	"time"
)

const (
	maxReplyBytes      = 64 << 20
	maxIdleConnections = 256
	connectTimeout     = 5 * time.Second
	// idleTimeout is under kvindex's 120 s, so that it never closes a connection that we are about to use.
	idleTimeout = 90 * time.Second
	// writeBufferBytes lets the headers and 8k packed ids leave in one write.
	writeBufferBytes = 64 << 10
)

// connections are those to one server. The caller's own goroutine writes a request and reads its reply,
// where http.Transport wakes two others and waits to be woken by them.
type connections struct {
	address string
	// tlsConfig is nil for plain HTTP.
	tlsConfig *tls.Config
	mutex     sync.Mutex
	// idle ends with the one that was used last.
	idle     []*connection
	isClosed bool
}

type connection struct {
	net.Conn
	socket    syscall.RawConn
	reader    *bufio.Reader
	writer    *bufio.Writer
	idleSince time.Time
	// mayGetTickets holds from a TLS handshake to the first reply, before which session tickets come unasked.
	mayGetTickets bool
}

func newConnections(server *url.URL, tlsConfig *tls.Config) *connections {
	if server.Scheme == "http" {
		return &connections{address: net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "80"))}
	}
	tlsConfig.ServerName = server.Hostname()
	return &connections{address: net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "443")), tlsConfig: tlsConfig}
}

// exchange sends a request and reads its whole reply, or gives up when ctx ends.
func (p *connections) exchange(ctx context.Context, request *http.Request) (status int, reply []byte, err error) {
	conn, err := p.take(ctx)
	if err != nil {
		return 0, nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	status, reply, isReusable, err := conn.exchange(request)
	if stop() && isReusable {
		p.put(conn)
	} else {
		go conn.Close() // TLS may wait to say goodbye.
	}
	if err != nil {
		return 0, nil, cmp.Or(ctx.Err(), err)
	}
	return status, reply, nil
}

func (p *connections) close() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for _, conn := range p.idle {
		go conn.Close()
	}
	p.idle, p.isClosed = nil, true
}

// take finds or makes a connection. One that is ready too late for its caller serves the next.
func (p *connections) take(ctx context.Context) (*connection, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for conn := p.pop(); conn != nil; conn = p.pop() {
		if time.Since(conn.idleSince) < idleTimeout && conn.isQuiet() {
			return conn, nil
		}
		go conn.Close()
	}
	made, failed := make(chan *connection), make(chan error, 1)
	go func() {
		conn, err := p.dial()
		if err != nil {
			failed <- err
			return
		}
		select {
		case made <- conn:
		case <-ctx.Done():
			p.put(conn)
		}
	}()
	select {
	case conn := <-made:
		return conn, nil
	case err := <-failed:
		return nil, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (p *connections) pop() (conn *connection) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		conn, p.idle[last], p.idle = p.idle[last], nil, p.idle[:last]
	}
	return conn
}

func (p *connections) put(conn *connection) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	conn.idleSince = time.Now()
	p.idle = append(p.idle, conn)
	if p.isClosed || len(p.idle) > maxIdleConnections || conn.idleSince.Sub(p.idle[0].idleSince) > idleTimeout {
		go p.idle[0].Close()
		p.idle[0], p.idle = nil, p.idle[1:]
	}
}

func (p *connections) dial() (*connection, error) {
	ctx, cancel := context.WithTimeout(context.Background(), connectTimeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", p.address)
	if err != nil {
		return nil, err
	}
	socket, err := conn.(*net.TCPConn).SyscallConn()
	if err == nil && p.tlsConfig != nil {
		secure := tls.Client(conn, p.tlsConfig)
		conn, err = secure, secure.HandshakeContext(ctx)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	reader, writer := bufio.NewReader(conn), bufio.NewWriterSize(conn, writeBufferBytes)
	return &connection{Conn: conn, socket: socket, reader: reader, writer: writer, mayGetTickets: p.tlsConfig != nil}, nil
}

// isQuiet tells that the server has neither closed an idle connection nor sent anything on it.
func (c *connection) isQuiet() bool {
	var waiting int
	var peekErr error
	err := c.socket.Control(func(descriptor uintptr) {
		waiting, _, peekErr = syscall.Recvfrom(int(descriptor), make([]byte, 1), syscall.MSG_PEEK)
	})
	return err == nil && (peekErr == syscall.EAGAIN || (c.mayGetTickets && waiting > 0))
}

// exchange reads even after a failed write, since a server may refuse a body and close before its end.
func (c *connection) exchange(request *http.Request) (status int, reply []byte, isReusable bool, err error) {
	c.mayGetTickets = false
	writeErr := cmp.Or(request.Write(c.writer), c.writer.Flush())
	c.reader.Reset(io.LimitReader(c.Conn, maxReplyBytes))
	response, err := http.ReadResponse(c.reader, request)
	for err == nil && response.StatusCode < http.StatusOK {
		response, err = http.ReadResponse(c.reader, request)
	}
	if err == nil {
		reply, err = io.ReadAll(response.Body)
	}
	if err != nil {
		return 0, nil, false, cmp.Or(writeErr, err)
	}
	return response.StatusCode, reply, writeErr == nil && !response.Close && c.reader.Buffered() == 0, nil
}
