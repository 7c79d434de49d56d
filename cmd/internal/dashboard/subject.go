package dashboard

import (
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/weir/weir/internal/check"
)

// subjectKind says what sort of thing a subject is.
type subjectKind string

const (
	tenantKind      subjectKind = "tenant"
	userKind        subjectKind = "user"
	fingerprintKind subjectKind = "fingerprint" // of a token or an API key
	addressKind     subjectKind = "address"     // or a network
	webhookKind     subjectKind = "webhook"
)

// subject is something that has a page of its own.
type subject struct {
	Kind subjectKind `json:"kind"`
	Name string      `json:"name"`
}

func (s subject) search() string { return string(s.Kind) + ":" + s.Name }

// candidate is one way to read the text of a search.
type candidate struct {
	subject
	// Certain says that the text names its kind, as "user:ada" does and "ada" does not.
	Certain bool `json:"-"`
	// keyDigest is set if the text is read as an API key. It is the key's SHA-256, under which the gateway counts it.
	keyDigest string
}

// shownName matches a name as an alert shows it: in Go's double quotes, or else one word.
const shownName = `("(?:[^"\\]|\\.)*"|\S+)`

var (
	fingerprintPattern = regexp.MustCompile(`(?i)^(?:(?:token|api_key):)?([0-9a-f]{16})$`)
	linkPattern        = regexp.MustCompile(`#/find/([^\s?|>)]+)`)
	// sentencePatterns find the subject in the sentences of alerts. The first that matches is used.
	sentencePatterns = []*regexp.Regexp{
		regexp.MustCompile(`(?:^|\s)("(?:user|token|api_key):(?:[^"\\]|\\.)*"|(?:user|token|api_key):\S+)(?: of tenant .*)? had \d+ hit`),
		regexp.MustCompile(`(?:^|\s)(?:Tenant|Address|Subnet) ` + shownName + ` (?:had|used) \d`),
		regexp.MustCompile(`(?:^|\s)(?:Process|for tenant) ` + shownName + `, (?:which runs|and the)`),
		regexp.MustCompile(`(?:^|\s)[a-z]+_[a-z_]+ for ` + shownName + ` has cleared`),
	}
)

// candidatesFor returns what a search may mean, the likeliest first. Ids are compared exactly and may
// hold any text, so none of it is cut off.
func candidatesFor(search string) []candidate {
	var all []candidate
	add := func(certain bool, kind subjectKind, name string) {
		s := subject{kind, name}
		tooLong := len(name) > check.MaxValueBytes || (kind == tenantKind && len(name) > check.MaxIDBytes)
		if name != "" && !tooLong && !slices.ContainsFunc(all, func(c candidate) bool { return c.subject == s }) {
			all = append(all, candidate{subject: s, Certain: certain})
		}
	}
	if caller, ok := parseCaller(search); ok {
		add(true, caller.Kind, caller.Name)
	}
	if kind, id, _ := strings.Cut(search, ":"); strings.EqualFold(kind, string(tenantKind)) {
		add(true, tenantKind, id)
	}
	add(false, tenantKind, search)
	add(false, userKind, search)
	add(false, webhookKind, search)
	return all
}

// keyCandidates reads a search as an API key, or as a key's SHA-256. A key has two fingerprints: that of its
// digest, which the gateway sends, and its own, for a program that sends the key itself.
func keyCandidates(search string) []candidate {
	key, certain := strings.CutPrefix(strings.TrimSpace(search), check.APIKey+":")
	if _, isCaller := parseCaller(strings.TrimSpace(search)); isCaller || key == "" || strings.ContainsFunc(key, unicode.IsSpace) {
		return nil
	}
	digests := []string{check.KeyDigest(key)}
	if check.IsKeyDigest(key) && certain {
		digests = []string{key}
	} else if check.IsKeyDigest(key) { // A key can itself be 64 hex digits.
		digests = append(digests, key)
	}
	var all []candidate
	for _, digest := range digests {
		all = append(all, candidate{subject{fingerprintKind, check.Fingerprint(digest)}, certain, digest})
	}
	return append(all, candidate{subject: subject{fingerprintKind, digests[0][:check.FingerprintLength]}, keyDigest: digests[0]})
}

// nameIn takes the name out of what was pasted: an alert's link, its sentence, or a name with the
// spaces, quotes and punctuation that stood around it.
func nameIn(pasted string) string {
	if link := linkPattern.FindStringSubmatch(pasted); link != nil {
		if name, err := url.PathUnescape(link[1]); err == nil {
			return name
		}
	}
	name := strings.TrimSpace(pasted)
	if unquoted, err := strconv.Unquote(name); err == nil {
		return unquoted
	}
	for _, pattern := range sentencePatterns {
		if match := pattern.FindStringSubmatch(name); match != nil {
			name = match[1]
			break
		}
	}
	name = strings.TrimRight(name, ".,;")
	if unquoted, err := strconv.Unquote(name); err == nil {
		return unquoted
	}
	return strings.Trim(name, "'`")
}

// parseCaller reads a principal as alerts show it, a bare fingerprint, an address or a network.
func parseCaller(text string) (subject, bool) {
	if kind, id, _ := strings.Cut(text, ":"); strings.EqualFold(kind, check.User) && id != "" {
		return subject{userKind, id}, true
	}
	if match := fingerprintPattern.FindStringSubmatch(text); match != nil {
		return subject{fingerprintKind, strings.ToLower(match[1])}, true
	}
	network, err := check.ParseNetwork(text)
	switch {
	case err != nil:
		return subject{}, false
	case network.IsSingleIP():
		return subject{addressKind, network.Addr().String()}, true
	default:
		return subject{addressKind, network.String()}, true
	}
}

func (s subject) isTenant(tenant string) bool { return s == subject{tenantKind, tenant} }

// isCaller says whether a principal, address or network, as alerts and events write it, is the
// subject. Two networks count as the same if one lies within the other.
func (s subject) isCaller(text string) bool {
	if s.Kind == tenantKind || text == "" {
		return false
	}
	caller, _ := parseCaller(text)
	if s.Kind != addressKind || caller.Kind != addressKind {
		return s == caller
	}
	ours, _ := check.ParseNetwork(s.Name) // Both subjects were made from valid networks.
	theirs, _ := check.ParseNetwork(caller.Name)
	return ours.Overlaps(theirs)
}
