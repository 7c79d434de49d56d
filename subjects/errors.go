package subjects

// Code classifies an [Error].
type Code string

// The error codes.
const (
	BadRequest  Code = "bad_request" // the request is malformed
	TooLarge    Code = "too_large"   // the request, or its reply, is past a bound
	UnknownID   Code = "unknown_id"  // nothing is known under this id
	QueueFull   Code = "queue_full"  // the webhook queue has no room
	KeyRefused  Code = "invalid_key" // a question about usage has a key that a check would be refused for
	Unavailable Code = "unavailable" // Weir could not do it now; send it again
)

// Error says why a request could not be judged. Its message names the field and the cause.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return string(e.Code) + ": " + e.Message }

// ErrorReply is how an [Error] travels.
type ErrorReply struct {
	Error *Error `json:"error"`
}
