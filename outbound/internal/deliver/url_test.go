package deliver

import "testing"

func TestURLsAreSentAsABrowserWouldSendThem(t *testing.T) {
	for typed, want := range map[string]string{
		"https://example.com/h?text=gól":          "https://example.com/h?text=g%C3%B3l",
		"https://example.com/h?text=g%C3%B3l+1%":  "https://example.com/h?text=g%C3%B3l+1%",
		`https://example.com/a b?q="it's" <b>&{}`: "https://example.com/a%20b?q=%22it%27s%22%20%3Cb%3E&{}",
		"https://example.com/a%2Fb/gól/{id}":      "https://example.com/a%2Fb/g%C3%B3l/%7Bid%7D",
		"https://example.com/a/./b/../c//d/?#top": "https://example.com/a/c//d/?",
		"HTTPS://Bücher.Example:443":              "https://xn--bcher-kva.example",
		"http://rené:heslo@faß.example:8080/":     "http://ren%C3%A9:heslo@xn--fa-hia.example:8080/",
		"http://My_Service.example:/":             "http://my_service.example/",
		"http://[2001:DB8::80]:80/":               "http://[2001:db8::80]/",
	} {
		for _, text := range []string{typed, want} {
			if got, err := NormalizeURL(text); got != want {
				t.Errorf("%s is sent as %s (%v), want %s", text, got, err, want)
			}
		}
	}
}
