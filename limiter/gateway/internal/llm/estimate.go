package llm

import "bytes"

// textCount estimates the tokens in the contents of a JSON string, which may arrive in parts. It has no
// tokenizer's tables, but cuts text where tokenizers do: between words, short runs of digits and punctuation.
type textCount struct {
	pieces, bytes int64
	last          class
	// room is how many more characters of the last class the present piece takes.
	room int8
	// escape is how much of an escape has been read, and code is its hex digits so far.
	escape int8
	code   rune
}

// class is a kind of character. A piece holds characters of one class.
type class uint8

const (
	nothing class = iota
	lower
	upper
	digit
	space
	newline
	punctuation
	// narrow letters take two bytes, as Cyrillic ones do. Wide ones take more, as Chinese ones do.
	narrow
	wide
	continuation
	backslash
)

// pieceLength is how many characters of a class the first piece of a run takes, and each later one.
var pieceLength = [...]struct{ first, later int8 }{
	lower: {12, 4}, upper: {4, 3}, digit: {3, 3}, space: {1, 16}, newline: {8, 8}, punctuation: {3, 3}, narrow: {4, 3}, wide: {1, 1},
}

var classOf = func() (classes [256]class) {
	for b := range classes {
		switch {
		case 'a' <= b && b <= 'z':
			classes[b] = lower
		case 'A' <= b && b <= 'Z':
			classes[b] = upper
		case '0' <= b && b <= '9':
			classes[b] = digit
		case b == ' ':
			classes[b] = space
		case b == '\\':
			classes[b] = backslash
		case b < 0x80:
			classes[b] = punctuation
		case b < 0xC0:
			classes[b] = continuation
		case b < 0xE0:
			classes[b] = narrow
		default:
			classes[b] = wide
		}
	}
	return classes
}()

func (t *textCount) add(part []byte) {
	t.bytes += int64(len(part))
	for _, b := range part {
		c := classOf[b]
		if t.escape > 0 || c == backslash {
			c = t.unescape(b)
		}
		switch {
		case c == continuation:
		case c == t.last && t.room > 0:
			t.room--
		case c == t.last:
			t.pieces, t.room = t.pieces+1, pieceLength[c].later-1
		default:
			// One space belongs to the word after it, and a capital to the rest of its word.
			if c != space && (c != lower || t.last != upper) {
				t.pieces++
			}
			t.last, t.room = c, pieceLength[c].first-1
		}
	}
}

// unescape reads one byte of an escape. It returns the character's class at the last, so that a text
// counts the same however its client wrote it.
func (t *textCount) unescape(b byte) class {
	const unicodeEscape = int8(len(`\u0000`))
	t.escape++
	switch {
	case t.escape == 2 && b != 'u':
		t.escape, t.bytes = 0, t.bytes-1
		if b == 'n' || b == 'r' || b == 't' {
			return newline
		}
		return punctuation
	case t.escape <= 2:
		t.code = 0
		return continuation
	}
	t.code = t.code<<4 | rune((b&0xF+b>>6*9)&0xF)
	if t.escape < unicodeEscape {
		return continuation
	}
	t.escape = 0
	switch {
	case t.code < 0x80:
		t.bytes -= 5
		return min(classOf[t.code], punctuation)
	case t.code < 0x800:
		t.bytes -= 4
		return narrow
	}
	t.bytes -= 3
	return wide
}

// perToken is the number of parts in which a token is counted, so that short texts add up without rounding.
const perToken = 28

// size is the estimate, in parts of a token. A lone piece is one token. Anything longer is at least what is
// usual for its bytes: four to a token, or three and a half for Anthropic.
func (t *textCount) size(endpoint Endpoint) int64 {
	switch {
	case t.pieces <= 1 && t.bytes <= 16:
		return min(t.bytes, 1) * perToken
	case endpoint == Messages:
		return max(t.pieces*perToken, t.bytes*perToken*2/7)
	}
	return max(t.pieces*perToken, t.bytes*perToken/4)
}

func wholeTokens(size int64) int64 { return (size + perToken - 1) / perToken }

const (
	// attachmentTokens is what an image, a sound or a file is taken for: about the most that one image takes.
	attachmentTokens = 1600
	// messageTokens is what a provider puts around each message.
	messageTokens = 3
)

// promptCount adds up the text of a request.
type promptCount struct {
	skimmer
	endpoint Endpoint
	current  textCount
	size     int64
	// caches says that the request asks for caching, and refers that it stands for text which it does not hold.
	caches, refers bool
}

func (r *Request) estimatePrompt() {
	p := &promptCount{endpoint: r.Endpoint}
	p.skim(r.body, p)
	if r.Prompt = (Usage{Input: wholeTokens(p.size)}); p.caches {
		r.Prompt = Usage{CacheWrite: wholeTokens(p.size)}
	}
	r.HidesInput = p.refers && r.Endpoint != Messages // Anthropic states the input in its first event.
}

func (p *promptCount) text(part []byte) {
	if !p.isAttachment() {
		p.current.add(part)
	}
}

// isAttachment says that the present string is a file in base64, or the address of one.
func (p *promptCount) isAttachment() bool {
	switch string(p.name()) {
	case "image_url", "file_url", "file_id", "file_data":
		return true
	case "url":
		return bytes.HasSuffix(p.path, []byte(".image_url.url")) || bytes.HasSuffix(p.path, []byte(".source.url"))
	case "data":
		isEncoded := len(p.value) == maxValue && !bytes.ContainsAny(p.value, " ,")
		return isEncoded && (bytes.HasSuffix(p.path, []byte(".source.data")) || bytes.HasSuffix(p.path, []byte(".input_audio.data")))
	}
	return false
}

// isReference says that the present string names input which the provider has stored, or will fetch.
func (p *promptCount) isReference(value []byte) bool {
	switch string(p.path) {
	case ".previous_response_id", ".conversation", ".conversation.id", ".prompt.id":
		return true
	case ".input.type":
		return string(value) == "item_reference"
	case ".tools.type":
		return string(value) != "function" && string(value) != "custom"
	}
	return false
}

func (p *promptCount) scalar(value []byte, quoted bool) {
	size := p.current.size(p.endpoint)
	switch name := string(p.name()); {
	case p.depth == 1 && (!quoted || name == "model"), bytes.HasPrefix(p.path, []byte(".stream_options.")):
		size = 0 // It is a setting.
	case bytes.Contains(p.path, []byte(".cache_control.")):
		size, p.caches = 0, true
	case !quoted:
		size = perToken // The input of embeddings can be a list of tokens.
	case p.isAttachment():
		size, p.refers = attachmentTokens*perToken, true
	case p.isReference(value):
		p.refers = true
	case name == "role":
		size += messageTokens * perToken
	case name == "signature", name == "encrypted_content":
		size = p.current.bytes * perToken / 6 // It is earlier reasoning, in base64.
	case bytes.HasPrefix(p.path, []byte(".tools.")):
		size += 2 * perToken // The model also reads the names in a schema.
	}
	p.size, p.current = p.size+size, textCount{}
}
