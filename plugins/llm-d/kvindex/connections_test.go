package kvindex

import (
	"context"
	"crypto/tls"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func serve(t *testing.T, answer http.HandlerFunc) (*httptest.Server, *connections) {
	server := httptest.NewServer(answer)
	t.Cleanup(server.Close)
	address, err := url.Parse(server.URL)
	require.NoError(t, err)
	pool := newConnections(address, &tls.Config{})
	t.Cleanup(pool.close)
	return server, pool
}

func ask(ctx context.Context, pool *connections, content string) (int, string, error) {
	request, _ := http.NewRequest(http.MethodPost, "http://"+pool.address, strings.NewReader(content))
	status, reply, err := pool.exchange(ctx, request)
	return status, string(reply), err
}

func requireReply(t *testing.T, pool *connections, content, expected string) {
	t.Helper()
	_, reply, err := ask(t.Context(), pool, content)
	require.NoError(t, err)
	require.Equal(t, expected, reply)
}

func TestAConnectionThatTheServerClosedCostsNoCall(t *testing.T) {
	server, pool := serve(t, answering(http.StatusOK, "yes"))
	requireReply(t, pool, "", "yes")
	server.CloseClientConnections()
	require.Eventually(t, func() bool { return !pool.idle[0].isQuiet() }, time.Minute, time.Millisecond)
	requireReply(t, pool, "", "yes")
}

func TestALateReplyIsNotTakenForTheNextOne(t *testing.T) {
	ctx, giveUp := context.WithCancel(t.Context())
	late := make(chan struct{})
	_, pool := serve(t, func(w http.ResponseWriter, request *http.Request) {
		content, _ := io.ReadAll(request.Body)
		if string(content) == "first" {
			giveUp()
			<-late
		}
		_, _ = w.Write(content)
	})
	_, _, err := ask(ctx, pool, "first")
	close(late)
	require.ErrorIs(t, err, context.Canceled)
	requireReply(t, pool, "second", "second")
}

func TestInterimChunkedAndLastRepliesAreRead(t *testing.T) {
	var calls atomic.Int32
	_, pool := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		if calls.Add(1) == 2 {
			w.Header().Set("Connection", "close")
		}
		_, _ = io.WriteString(w, "ye")
		w.(http.Flusher).Flush()
		_, _ = io.WriteString(w, "s")
	})
	for _, idle := range []int{1, 0, 1} {
		requireReply(t, pool, "", "yes")
		require.Len(t, pool.idle, idle)
	}
}

func TestARefusalBeforeTheBodysEndIsRead(t *testing.T) {
	_, pool := serve(t, answering(http.StatusRequestEntityTooLarge, ""))
	status, _, err := ask(t.Context(), pool, strings.Repeat("a", 32<<20))
	require.NoError(t, err)
	require.Equal(t, http.StatusRequestEntityTooLarge, status)
}
