package route

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
)

const (
	formType      = "application/x-www-form-urlencoded"
	multipartType = "multipart/form-data"
	// charsetMember is the member by which a form may tell some servers its character set.
	charsetMember = "_charset_"
)

// member finds one value in JSON or in a form. The app has a parser of its own, so whatever two parsers could
// take differently is an error: a client could show Weir one account, and the app another.
type member struct {
	name string
	// path is the name cut at its dots and brackets: user.email and user[email] are both "email" within "user".
	path []string
}

func newMember(name string) member {
	return member{name, strings.FieldsFunc(name, func(r rune) bool { return r == '.' || r == '[' || r == ']' })}
}

// resembles says whether some parser takes a written name for the wanted one. Go ignores case, PHP drops spaces
// and stops at a NUL, and several read email[] and email[0] as email.
func resembles(written, wanted string) bool {
	left := strings.TrimFunc(wanted, isNoLetter)
	for _, r := range written {
		next, size := utf8.DecodeRuneInString(left)
		switch {
		case left == "" && (r == '[' || r == 0):
			return true
		case isNoLetter(r):
		case left == "" || unicode.ToLower(unicode.ToUpper(r)) != unicode.ToLower(unicode.ToUpper(next)):
			return false
		default:
			left = strings.TrimLeftFunc(left[size:], isNoLetter)
		}
	}
	return left == ""
}

func isNoLetter(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsNumber(r) }

// sighting collects the places at which a form names a member.
type sighting struct {
	member
	value string
	count int
	// misspelt says that one of them has only a similar name.
	misspelt bool
}

func (s *sighting) add(name, value string) {
	s.value, s.count = value, s.count+1
	s.misspelt = s.misspelt || (name != s.name && name != s.path[0]+bracketed(s.path[1:]))
}

func bracketed(names []string) (text string) {
	for _, name := range names {
		text += "[" + name + "]"
	}
	return text
}

func (s *sighting) result() (string, error) {
	switch {
	case s.count == 0:
		return "", errMissing
	case s.count > 1 || s.misspelt:
		return "", errRepeated
	}
	return s.value, nil
}

// inForm reads a query, or a body that is written like one.
func (m member) inForm(form string) (string, error) {
	for pair := range strings.SplitSeq(form, "&") {
		// Older parsers also end a pair at a semicolon.
		for piece := range strings.SplitSeq(pair, ";") {
			switch written, encoded, hasValue := strings.Cut(piece, "="); {
			case !hasValue:
			case formName(written) == charsetMember && !strings.EqualFold(encoded, "utf-8"), strings.Contains(written, "%") && wideEscape.MatchString(written):
				return "", errors.New("must be in a form that is encoded as UTF-8")
			case len(piece) < len(pair) && resembles(formName(written), m.name):
				return "", errors.New("is beside a semicolon that is not escaped")
			}
		}
	}
	return m.amongPairs(form)
}

// amongPairs finds what a parser of forms would in any text, also in one that is not meant as a form.
func (m member) amongPairs(text string) (string, error) {
	seen := sighting{member: m}
	for pair := range strings.SplitSeq(text, "&") {
		written, encoded, hasValue := strings.Cut(pair, "=")
		if name := formName(written); name == m.name || (hasValue && resembles(name, m.name)) {
			value, err := url.QueryUnescape(encoded)
			if err != nil {
				return "", errors.New("has a malformed escape")
			}
			seen.add(name, value)
		}
	}
	return seen.result()
}

func formName(written string) string { return decode(strings.ReplaceAll(written, "+", " ")) }

// wideEscape matches a name with an escape such as %u0065, which some servers decode.
var wideEscape = regexp.MustCompile(`^[\w%]*%[uU][[:xdigit:]]{4}[\w%]*$`)

// inBody reads a body in each way in which an app might, since many ignore the Content-Type.
func (m member) inBody(r Request) (string, error) {
	mediaType, parameters, err := bodyType(r)
	if err != nil {
		return "", err
	}
	body, err := r.Body()
	if err != nil {
		return "", err
	}
	var value string
	text := string(body)
	_, afterBrace, _ := bytes.Cut(body, []byte("{")) // A browser escapes any brace in a form.
	switch {
	case mediaType == multipartType:
		value, err = m.inParts(body, parameters["boundary"])
	case strings.HasSuffix(mediaType, "json"), bytes.Contains(afterBrace, []byte(":")):
		value, err = m.inJSON(body)
	default:
		value, err = m.inForm(text)
	}
	if err != nil {
		return "", err
	}
	if !isReadableAs(value, parameters["charset"]) {
		return "", errors.New("must be in UTF-8")
	}
	asForm, err := m.amongPairs(text)
	return value, agree(value, asForm, err)
}

// isReadableAs says whether a character set gives the same text as UTF-8 does.
func isReadableAs(value, charset string) bool {
	switch strings.ToLower(charset) {
	case "", "utf-8", "utf8":
		return true
	case "us-ascii", "iso-8859-1":
		return !strings.ContainsFunc(value, func(r rune) bool { return r > unicode.MaxASCII })
	}
	return false
}

// bodyType accepts the types whose members can be read here. A script's fetch sends JSON as text/plain.
func bodyType(r Request) (mediaType string, parameters map[string]string, err error) {
	if encoding, err := soleHeader(r.Header, "Content-Encoding"); err != nil || (encoding != "" && !strings.EqualFold(encoding, "identity")) {
		return "", nil, errors.New("cannot be read in a body that has a Content-Encoding")
	}
	written, err := soleHeader(r.Header, "Content-Type")
	if err == nil && written != "" {
		mediaType, parameters, err = mime.ParseMediaType(written)
	}
	known := slices.Contains([]string{"", "text/plain", "application/json", formType, multipartType}, mediaType) || strings.HasSuffix(mediaType, "+json")
	if err != nil || !known || !plainType.MatchString(written) {
		return "", nil, errors.New("needs one Content-Type, of JSON or of a form")
	}
	return mediaType, parameters, nil
}

// plainType matches a Content-Type in which no parameter can hide another, or a second type.
var plainType = regexp.MustCompile(`^[\w./+-]*(\s*;\s*(?i:charset|boundary|v|version)=("[\w'()+./:=? -]*"|[\w'+.-]+))*[\s;]*$`)

var errNotJSON = errors.New("cannot be read, since the body is not one JSON object in UTF-8")

func (m member) inJSON(body []byte) (string, error) {
	value := jsontext.Value(bytes.TrimPrefix(body, []byte("\uFEFF")))
	if !value.IsValid(jsontext.AllowDuplicateNames(true)) || value.Kind() != '{' {
		return "", errNotJSON
	}
	for _, name := range m.path {
		var err error
		if value, err = soleMember(value, name); err != nil {
			return "", err
		}
	}
	switch {
	case value.Kind() == '"':
		text, err := jsontext.AppendUnquote(nil, value)
		return string(text), err
	case value.Kind() == 'n':
		return "", errMissing
	case len(value) <= maxExactDigits && len(bytes.Trim(value, "0123456789")) == 0 && !bytes.ContainsAny(value, ".eE"):
		return string(value), nil
	}
	return "", errors.New("must be a string or a whole number")
}

// maxExactDigits is the most digits of a number that JavaScript is sure not to round.
const maxExactDigits = 15

// soleMember is given valid JSON, so its decoder cannot fail.
func soleMember(object jsontext.Value, name string) (found jsontext.Value, err error) {
	if object.Kind() != '{' {
		return nil, errMissing
	}
	decoder := jsontext.NewDecoder(bytes.NewBuffer(object), jsontext.AllowDuplicateNames(true))
	_, _ = decoder.ReadToken()
	for decoder.PeekKind() == '"' {
		token, _ := decoder.ReadToken()
		written := token.String()
		value, _ := decoder.ReadValue()
		if !resembles(written, name) {
			continue
		}
		if found != nil || written != name {
			return nil, errRepeated
		}
		found = value.Clone()
	}
	if found == nil {
		return nil, errMissing
	}
	return found, nil
}

// plainDisposition matches the header of a part as browsers and the usual libraries write it.
var plainDisposition = regexp.MustCompile(`^form-data; ?name=(?:"([^"\\;%]*)"|([\w.-]+))(; ?filename=(?:"[^"\\;]*"|[\w.-]+)(?:; ?filename\*=[\w'%.-]+)?)?$`)

var errOddParts = errors.New("cannot be read, since the multipart form is not written as a browser writes one")

func (m member) inParts(body []byte, boundary string) (string, error) {
	delimiter := []byte("--" + boundary)
	seen, parts := sighting{member: m}, 0
	reader := multipart.NewReader(bytes.NewReader(body), boundary)
	for ; ; parts++ {
		part, err := reader.NextRawPart()
		if err == io.EOF { //nolint:errorlint // An EOF that is wrapped means that the form was cut short.
			break
		}
		if err == nil {
			err = seen.addPart(part)
		}
		if err != nil {
			return "", errOddParts
		}
	}
	// A laxer parser would find further parts wherever else the boundary or a part's header stands.
	if !bytes.HasPrefix(body, delimiter) || bytes.Count(body, delimiter) != parts+1 ||
		bytes.Count(body, slices.Concat([]byte("\r\n"), delimiter)) != parts ||
		bytes.Count(bytes.ToLower(body), []byte("content-disposition")) != parts {
		return "", errOddParts
	}
	return seen.result()
}

func (s *sighting) addPart(part *multipart.Part) error {
	disposition := plainDisposition.FindStringSubmatch(part.Header.Get("Content-Disposition"))
	if disposition == nil {
		return errOddParts
	}
	name, isFile := disposition[1]+disposition[2], disposition[3] != ""
	if name != charsetMember && !resembles(name, s.name) {
		return nil
	}
	content, err := io.ReadAll(part)
	value := string(content)
	_, parameters, _ := mime.ParseMediaType(part.Header.Get("Content-Type")) // Most parts have none.
	switch encoding := strings.ToLower(strings.Join(part.Header["Content-Transfer-Encoding"], ",")); {
	case err != nil:
		return fmt.Errorf("reading a part: %w", err)
	case name == charsetMember && strings.EqualFold(value, "utf-8"):
		return nil
	case name == charsetMember, isFile, !slices.Contains([]string{"", "8bit", "binary"}, encoding),
		len(part.Header["Content-Type"]) > 1, !plainType.MatchString(part.Header.Get("Content-Type")), !isReadableAs(value, parameters["charset"]):
		return errOddParts
	}
	s.add(name, value)
	return nil
}
