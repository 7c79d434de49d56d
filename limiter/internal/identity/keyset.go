package identity

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/secreturl"
)

const (
	// refreshEvery is how soon a withdrawn key stops being believed.
	refreshEvery = time.Minute
	// earlyRefreshEvery is how often tokens that fit no key may cause a fetch. Anyone can make those.
	earlyRefreshEvery = 5 * time.Second
	fetchTimeout      = 3 * time.Second
	maxKeySetBytes    = 1 << 20
	// maxKeysTried bounds the signatures that are checked for a token which has no kid.
	maxKeysTried = 8
)

// KeySet follows a JSON Web Key Set at a URL or in a file. While that cannot be read, it keeps the
// keys that it read last.
type KeySet struct {
	source policy.JWT
	now    func() time.Time
	// report is told the outcome of each fetch. It is called with mu held.
	report func(KeySetState)
	keys   atomic.Pointer[keys]

	mu sync.Mutex
	// fetching is closed when the fetch under way ends. It is nil between fetches.
	fetching  chan struct{}
	lastEarly time.Time
	state     KeySetState
}

// KeySetState is the health of a [KeySet].
type KeySetState struct {
	Keys int
	// Fetched is when the keys were last read. It is zero if they never were.
	Fetched time.Time
	// Err is why the last fetch failed, or nil.
	Err error
}

// keys is one version of a key set. It is replaced only when the set's text changes.
type keys struct {
	text   []byte
	public []jose.JSONWebKey
	// unreadable holds, by kid, why a key could not be read.
	unreadable map[string]error
}

// NewKeySet makes a key set that holds no keys until it is refreshed.
func NewKeySet(source string, now func() time.Time, report func(KeySetState)) *KeySet {
	return &KeySet{source: policy.JWT{JWKS: source}, now: now, report: report}
}

// State says how the last fetch went.
func (s *KeySet) State() KeySetState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

// Follow refreshes the keys from time to time, until ctx ends.
func (s *KeySet) Follow(ctx context.Context) {
	for {
		pause := refreshEvery
		if s.State().Err != nil {
			pause = earlyRefreshEvery
		}
		if retry.Sleep(ctx, pause) != nil {
			return
		}
		s.Refresh(ctx)
	}
}

// Refresh reads the keys again, or waits for the fetch that is under way.
func (s *KeySet) Refresh(ctx context.Context) { s.refresh(ctx, false) }

// refreshEarly is [KeySet.Refresh] for a token that fits no key. It does nothing if another did so lately.
func (s *KeySet) refreshEarly(ctx context.Context) { s.refresh(ctx, true) }

func (s *KeySet) refresh(ctx context.Context, early bool) {
	s.mu.Lock()
	if s.fetching == nil && (!early || s.now().Sub(s.lastEarly).Abs() >= earlyRefreshEvery) {
		if early {
			s.lastEarly = s.now()
		}
		s.fetching = make(chan struct{})
		go s.fetch() // It has a goroutine of its own, so that a client who hangs up cannot cancel it.
	}
	fetching, failing := s.fetching, s.state.Err != nil
	s.mu.Unlock()
	// A request does not wait for a source that is known to be failing.
	if fetching != nil && (!early || !failing) {
		select {
		case <-fetching:
		case <-ctx.Done():
		}
	}
}

func (s *KeySet) fetch() {
	fetched, err := s.read()
	if last := s.current(); err == nil && (last == nil || !bytes.Equal(last.text, fetched.text)) {
		s.keys.Store(fetched)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.Err = err
	if err == nil {
		s.state.Keys, s.state.Fetched = len(fetched.public), s.now()
	}
	s.report(s.state)
	close(s.fetching)
	s.fetching = nil
}

func (s *KeySet) read() (*keys, error) {
	body, err := s.open()
	if err != nil {
		return nil, err
	}
	defer body.Close()
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(body, maxKeySetBytes), unicode.BOMOverride(transform.Nop)))
	if err != nil {
		return nil, err
	}
	return parseKeys(text)
}

func (s *KeySet) open() (io.ReadCloser, error) {
	if !s.source.JWKSIsURL() {
		return os.Open(s.source.JWKS)
	}
	response, err := (&http.Client{Timeout: fetchTimeout}).Get(s.source.JWKS)
	if err != nil {
		return nil, secreturl.Cause(err)
	}
	if response.StatusCode != http.StatusOK {
		response.Body.Close()
		return nil, fmt.Errorf("the server answered %d", response.StatusCode)
	}
	return response.Body, nil
}

// parseKeys skips the keys that cannot verify a signature, since issuers publish others beside them.
func parseKeys(text []byte) (*keys, error) {
	var set struct {
		Keys []json.RawMessage `json:"keys"`
	}
	if err := json.Unmarshal(text, &set); err != nil {
		return nil, fmt.Errorf("not a JSON Web Key Set of up to 1 MiB: %w", err)
	}
	parsed := &keys{text: text, unreadable: map[string]error{}}
	for _, written := range set.Keys {
		var key jose.JSONWebKey
		id, needed := forVerifying(written)
		if err := key.UnmarshalJSON(needed); err != nil {
			parsed.unreadable[id] = err
		} else if public := key.Public(); public.Valid() && key.Use != "enc" {
			parsed.public = append(parsed.public, public)
		}
	}
	if len(parsed.public) == 0 {
		return nil, errors.New(`it has no RSA, EC or Ed25519 signing key under "keys"`)
	}
	return parsed, nil
}

// forVerifying keeps only the members of a key that verifying needs, since a flaw in any other, such as a
// padded thumbprint, would cost the key. It also takes the key's numbers in either base64 alphabet.
func forVerifying(written json.RawMessage) (id string, kept []byte) {
	var members map[string]any
	_ = json.Unmarshal(written, &members) // Anything but an object leaves no members, and so no key.
	needed := map[string]string{}
	for name, value := range members {
		switch text, _ := value.(string); name {
		case "kty", "kid", "use", "alg", "crv":
			needed[name] = text
		case "n", "e", "x", "y":
			needed[name] = strings.Map(inURLAlphabet, text)
		}
	}
	kept, _ = json.Marshal(needed) // Strings always encode.
	return needed["kid"], kept
}

// current is nil for a nil set, and until the first fetch succeeds.
func (s *KeySet) current() *keys {
	if s == nil {
		return nil
	}
	return s.keys.Load()
}

// fitting lists the keys that may have signed a token with this kid and alg.
func (k *keys) fitting(id, algorithm string) []jwt.VerificationKey {
	if k == nil {
		return nil
	}
	var found []jwt.VerificationKey
	for _, key := range k.public {
		if (id == "" || key.KeyID == "" || key.KeyID == id) && (key.Algorithm == "" || key.Algorithm == algorithm) {
			found = append(found, key.Key)
		}
	}
	return found[:min(len(found), maxKeysTried)]
}
