package check

import "net/http"

// OperationOf is the operation of an HTTP request whose check names none.
func OperationOf(method string) string {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodOptions:
		return "read"
	case http.MethodDelete:
		return "mutate"
	default:
		return "write"
	}
}
