package kvindex

import (
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
)

func fileWith(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestBadSettingsNameTheCauseAndNoSecret(t *testing.T) {
	for cause, change := range map[string]func(*Settings){
		"url: needs the form":   func(s *Settings) { s.URL = "" },
		"url: may not have":     func(s *Settings) { s.URL = "https://me:hunter2@127.0.0.1" },
		`timeout: "250"`:        func(s *Settings) { s.Timeout = "250" },
		`timeout: "0s"`:         func(s *Settings) { s.Timeout = "0s" },
		`hold: "2h"`:            func(s *Settings) { s.Hold = "2h" },
		"feedbackRate: 5":       func(s *Settings) { s.FeedbackRate = 5 },
		"apiKeyFile: open":      func(s *Settings) { s.APIKeyFile = filepath.Join(t.TempDir(), "none") },
		"is empty":              func(s *Settings) { s.APIKeyFile = fileWith(t, "\n") },
		"must be one line":      func(s *Settings) { s.APIKeyFile = fileWith(t, "hunter2\nmore") },
		"no PEM certificate":    func(s *Settings) { s.CAFile = fileWith(t, "hunter2") },
		"caFile: needs an http": func(s *Settings) { s.URL, s.CAFile = "http://127.0.0.1", "ca.pem" },
	} {
		settings := DefaultSettings()
		settings.URL = "https://127.0.0.1"
		change(&settings)
		_, err := NewAdvisor(t.Context(), settings, prometheus.NewRegistry(), logr.Discard())
		require.ErrorContains(t, err, cause)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func TestAnEmptyKeyVariableIsRefused(t *testing.T) {
	t.Setenv(keyVariable, " ")
	settings := DefaultSettings()
	settings.URL = "http://127.0.0.1"
	_, err := NewAdvisor(t.Context(), settings, prometheus.NewRegistry(), logr.Discard())
	require.ErrorContains(t, err, keyVariable+" is empty")
}

func TestTLSTrustsOnlyTheGivenAuthorityAndTheKeyFileWins(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Header.Get("Authorization") != "Bearer from-file" || request.URL.Path != "/index/v1/score" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		answering(200, usualReply)(w, request)
	}))
	defer server.Close()
	authority := fileWith(t, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	t.Setenv(keyVariable, "from-environment")

	for caFile, expected := range map[string]outcome{authority: succeeded, "": unreachable} {
		settings := Settings{URL: server.URL + "/index/", Timeout: "1m", Hold: "1m", CAFile: caFile, APIKeyFile: fileWith(t, "from-file\n")}
		advisor, err := NewAdvisor(t.Context(), settings, prometheus.NewRegistry(), logr.Discard())
		require.NoError(t, err)
		advisor.Advise(t.Context(), byIDs(), both)
		require.Equal(t, 1, counted(advisor.metrics.scores, expected))
	}
}
