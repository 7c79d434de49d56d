package identity

import (
	"errors"
	"regexp"
	"slices"
	"strings"
)

// bearerTokens finds the JWT in the values of an Authorization header. It returns each way in which an
// app might read it, which is nearly always one, and none if the header has no token.
//
// It accepts more spellings than the standard does, because apps do. If a user could write a token in
// a way that the app accepts and Weir does not, that user would be served without being counted.
func bearerTokens(values []string) ([]string, error) {
	var readings []string
	add := func(token string) {
		for _, reading := range [...]string{token, withoutSkippedPadding(token)} {
			if reading != "" && !slices.Contains(readings, reading) {
				readings = append(readings, reading)
			}
		}
	}
	token, withRest, err := findToken(values)
	if err != nil {
		return nil, err
	}
	add(token)
	add(withRest)
	// Many apps remove the scheme by replacing it, wherever it stands, so it can be put inside a token.
	if value := strings.Join(values, ","); strings.LastIndex(value, "Bearer") > 0 {
		if token, withRest, err = findToken([]string{schemeRemover.Replace(value)}); err != nil {
			return nil, err
		}
		add(token)
		add(withRest)
	}
	return readings, nil
}

var schemeRemover = strings.NewReplacer("Bearer ", "", "Bearer", "")

// findToken returns the one JWT in the values, or "". It also returns the token with all that follows
// it, which is what an app verifies if it only cuts the scheme off.
func findToken(values []string) (token, withRest string, err error) {
	for _, value := range values {
		for word := range strings.FieldsFuncSeq(value, func(r rune) bool { return r == ',' || isSpace(r) }) {
			word = tokenIn(word)
			if word == "" {
				continue // This is the scheme, whichever it is, or a part of other credentials.
			}
			if token != "" && word != token {
				return "", "", errors.New("the header Authorization holds more than one token")
			}
			if token == "" {
				_, rest, _ := strings.Cut(value, word)
				token, withRest = word, word+rest
			}
		}
	}
	return token, withRest, nil
}

// tokenStart matches a JWT up to its signature. The shortest header, {"alg":"HS256"}, has 20 characters.
var tokenStart = regexp.MustCompile(`e[yw][\w-]{18,}\.[\w-]+\.`)

// tokenIn returns the JWT in a word, or "". It may follow a label, as in "Bearer:" or "token=".
func tokenIn(word string) string {
	if looksLikeJWT(word) {
		return word
	}
	if at := tokenStart.FindStringIndex(word); at != nil {
		return word[at[0]:]
	}
	return ""
}

// looksLikeJWT goes by the start of a JSON object in base64, which is "ey" or "ew".
func looksLikeJWT(word string) bool {
	word = strings.TrimLeft(word, quotes)
	return (strings.HasPrefix(word, "ey") || strings.HasPrefix(word, "ew")) && strings.Count(word, ".") >= 2
}

const quotes = `"'`

// withStandardSignature rewrites a token's signature as lenient base64 decoders read it: they take
// either alphabet, stop at padding and skip anything else. The rest of a token is signed, so it has
// only one spelling.
func withStandardSignature(token string) string {
	header, rest, _ := strings.Cut(strings.TrimLeft(token, quotes), ".")
	payload, signature, _ := strings.Cut(rest, ".")
	signature, _, _ = strings.Cut(signature, "=")
	return header + "." + payload + "." + strings.Map(inURLAlphabet, signature)
}

// inURLAlphabet maps a character of either base64 alphabet to the one for URLs, and drops any other.
func inURLAlphabet(r rune) rune {
	switch {
	case r == '+':
		return '-'
	case r == '/':
		return '_'
	case r == '-', r == '_', '0' <= r && r <= '9', 'a' <= r && r <= 'z', 'A' <= r && r <= 'Z':
		return r
	default:
		return -1
	}
}

// withoutSkippedPadding reads the "=" in a token's signature as Python's decoder does. That stops only
// at padding that completes a group of four characters, and skips any other.
func withoutSkippedPadding(token string) string {
	if !strings.Contains(token, "=") {
		return token
	}
	header, rest, _ := strings.Cut(token, ".")
	payload, signature, _ := strings.Cut(rest, ".")
	var kept strings.Builder
	padding := 0
	for part := range strings.SplitSeq(signature, "=") {
		if characters := strings.Map(inURLAlphabet, part); characters != "" {
			kept.WriteString(characters)
			padding = 0
		}
		padding++
		if inGroup := kept.Len() % 4; inGroup >= 2 && inGroup+padding >= 4 {
			break
		}
	}
	return header + "." + payload + "." + kept.String()
}
