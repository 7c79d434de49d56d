package promises

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
)

var (
	codeBlock    = regexp.MustCompile("(?s)```.*?```")
	localLink    = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`)
	heading      = regexp.MustCompile(`(?m)^#+ (.+)$`)
	notInAnchors = regexp.MustCompile(`[^\p{L}\d _-]`)
)

func TestEveryLinkInTheDocsLeadsSomewhere(t *testing.T) {
	var pages []string
	for _, pattern := range []string{"*.md", "docs/*.md", "docs/*/*.md"} {
		found, err := filepath.Glob("../../../" + pattern)
		if testenv.Must(t, err); len(found) == 0 {
			t.Fatalf("no page is named %s", pattern)
		}
		pages = append(pages, found...)
	}
	for _, page := range pages {
		for _, link := range localLink.FindAllStringSubmatch(prose(t, page), -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			if _, err := os.Stat(target); err != nil || link[2] != "" && !slices.Contains(anchors(t, target), link[2]) {
				t.Errorf("%s links to %s", page, strings.Trim(link[0], "]()"))
			}
		}
	}
}

func prose(t *testing.T, page string) string {
	text, err := os.ReadFile(page)
	testenv.Must(t, err)
	return codeBlock.ReplaceAllString(string(text), "")
}

func anchors(t *testing.T, page string) (names []string) {
	for _, match := range heading.FindAllStringSubmatch(prose(t, page), -1) {
		names = append(names, strings.ReplaceAll(notInAnchors.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}
