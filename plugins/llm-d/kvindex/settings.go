package kvindex

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"time"
	"unicode"
)

const keyVariable = "KVINDEX_API_KEY"

// Settings are the plugin's parameters. The key is not among them, since llm-d logs its configuration.
type Settings struct {
	URL string `json:"url"`
	// Timeout is the longest that a request waits for its scores, such as "250ms".
	Timeout string `json:"timeout"`
	// APIKeyFile wins over the variable KVINDEX_API_KEY.
	APIKeyFile string `json:"apiKeyFile"`
	// CAFile takes the place of the system's authorities.
	CAFile string `json:"caFile"`
	// Shadow asks and reports, but neither steers nor claims.
	Shadow bool `json:"shadow"`
	Claims bool `json:"claims"`
	// Hold is the longest that a request counts as running, such as "10m".
	Hold string `json:"hold"`
	// FeedbackRate is the share of responses whose usage is reported.
	FeedbackRate float64 `json:"feedbackRate"`
	// RankPerPort says that a pod's ports, in a row, each serve one of its ranks.
	RankPerPort bool `json:"rankPerPort"`
}

// DefaultSettings lack only the URL.
func DefaultSettings() Settings {
	return Settings{Timeout: "250ms", Claims: true, Hold: "10m", FeedbackRate: 0.05}
}

func (s Settings) baseURL() (string, error) {
	parsed, err := url.Parse(s.URL)
	if err != nil || parsed.Hostname() == "" || (parsed.Scheme != "http" && parsed.Scheme != "https") {
		return "", errors.New("url: needs the form http://HOST:PORT or https://HOST:PORT")
	}
	if parsed.User != nil || strings.ContainsAny(s.URL, "?#") {
		return "", errors.New("url: may not have a user, query or fragment; give a key in apiKeyFile or " + keyVariable)
	}
	return strings.TrimRight(parsed.String(), "/"), nil
}

func (s Settings) timeout() (time.Duration, error) {
	timeout, err := time.ParseDuration(s.Timeout)
	if err != nil || timeout <= 0 {
		return 0, fmt.Errorf("timeout: %q is not a positive duration such as 250ms", s.Timeout)
	}
	return timeout, nil
}

func (s Settings) hold() (time.Duration, error) {
	hold, err := time.ParseDuration(s.Hold)
	if err != nil || hold <= 0 || hold > time.Hour {
		return 0, fmt.Errorf("hold: %q is not a positive duration of at most 1h, such as 10m", s.Hold)
	}
	return hold, nil
}

func (s Settings) apiKey() (string, error) {
	given, isSet := os.LookupEnv(keyVariable)
	source, key := keyVariable, strings.TrimSpace(given)
	if s.APIKeyFile == "" && isSet && key == "" {
		return "", errors.New(keyVariable + " is empty; give it a value, or unset it")
	}
	if s.APIKeyFile != "" {
		content, err := os.ReadFile(s.APIKeyFile)
		if err != nil {
			return "", fmt.Errorf("apiKeyFile: %w", err)
		}
		if source, key = "apiKeyFile", strings.TrimSpace(string(content)); key == "" {
			return "", fmt.Errorf("apiKeyFile: %s is empty", s.APIKeyFile)
		}
	}
	if strings.ContainsFunc(key, unicode.IsControl) {
		return "", fmt.Errorf("%s: the key must be one line", source)
	}
	return key, nil
}

func (s Settings) tlsConfig() (*tls.Config, error) {
	if s.CAFile == "" {
		return &tls.Config{}, nil
	}
	if !strings.HasPrefix(strings.ToLower(s.URL), "https:") {
		return nil, errors.New("caFile: needs an https url")
	}
	content, err := os.ReadFile(s.CAFile)
	if err != nil {
		return nil, fmt.Errorf("caFile: %w", err)
	}
	authorities := x509.NewCertPool()
	if !authorities.AppendCertsFromPEM(content) {
		return nil, fmt.Errorf("caFile: %s holds no PEM certificate", s.CAFile)
	}
	return &tls.Config{RootCAs: authorities}, nil
}
