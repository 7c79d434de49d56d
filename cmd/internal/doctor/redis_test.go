package doctor

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/redisconn"
	"github.com/weir/weir/internal/testenv"
)

// expect fails unless one finding has the level, and holds the text in what it found or advises.
func expect(t *testing.T, findings []Finding, level Level, text string) {
	t.Helper()
	if !slices.ContainsFunc(findings, func(f Finding) bool {
		return f.Level == level && strings.Contains(f.Check+": "+f.Found+" "+f.Mend, text)
	}) {
		t.Errorf("no %q has %q in:\n%q", level, text, findings)
	}
}

func expectNone(t *testing.T, findings []Finding, levels ...Level) {
	t.Helper()
	for _, f := range findings {
		if slices.Contains(levels, f.Level) {
			t.Errorf("unexpected: %q", f)
		}
	}
}

func checkSingle(t *testing.T, url string) []Finding {
	return Redis(t.Context(), redisconn.Config{URL: url, Mode: redisconn.Single}, redisconn.DefaultPrefix)
}

func TestRedisSettings(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "--appendonly", "yes")
	expectNone(t, checkSingle(t, server.URL), NotChecked, Warning, Failure)
	for _, step := range []struct {
		setting, value string
		level          Level
		text           string
	}{
		{"appendonly", "no", Warning, "appendonly yes"},
		{"maxmemory", "1", Warning, "raise maxmemory"},
		{"maxmemory-policy", "volatile-lru", Failure, "maxmemory-policy noeviction"},
	} {
		testenv.Must(t, server.Client.ConfigSet(t.Context(), step.setting, step.value).Err())
		expect(t, checkSingle(t, server.URL), step.level, step.text)
	}
	if changes := server.Client.InfoMap(t.Context()).Item("Persistence", "rdb_changes_since_last_save"); changes != "0" {
		t.Errorf("the doctor made %s changes", changes)
	}
	replica := testenv.StartRedis(t, "--replicaof", "127.0.0.1", server.Port())
	expect(t, checkSingle(t, replica.URL), Failure, "is a replica")
	expect(t, checkSingle(t, "redis://"+testenv.FreeAddress(t)), Failure, "cannot be used")
}

func TestTheManualsACLPassesWithoutADenialAndNoLessDoes(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "--appendonly", "yes", "--dir", t.TempDir())
	manual, err := os.ReadFile("../../../docs/operations.md")
	testenv.Must(t, err)
	var acl []any
	for word := range strings.FieldsSeq(regexp.MustCompile(`ACL SETUSER .*`).FindString(string(manual))) {
		acl = append(acl, word)
	}
	testenv.Must(t, server.Client.Do(t.Context(), acl...).Err())
	url := "redis://weir:password@" + server.Address

	findings := checkSingle(t, url)
	expectNone(t, findings, Warning, Failure)
	for _, command := range redisconn.NeededCommands {
		name := strings.Fields(command)[0]
		testenv.Must(t, server.Client.Do(t.Context(), append(acl, "-"+name)...).Err())
		expect(t, checkSingle(t, url), Failure, "denies "+name+" on")
	}
	testenv.Must(t, server.Client.Do(t.Context(), append(acl, "-info")...).Err())
	expect(t, checkSingle(t, url), NotChecked, "noeviction")
	if denials, err := server.Client.ACLLog(t.Context(), 10).Result(); err != nil || len(denials) > 0 {
		t.Errorf("the ACL log has %d entries: %v", len(denials), err)
	}
	expect(t, Redis(t.Context(), redisconn.Config{URL: url, Mode: redisconn.Single}, "other:"), Failure, "~other:*")
}

func TestTheDoctorsScriptNamesAKeyAsServerlessRedisRequires(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "--slowlog-log-slower-than", "0")
	checkSingle(t, server.URL)
	commands, err := server.Client.SlowLogGet(t.Context(), -1).Result()
	testenv.Must(t, err)
	var keys []string
	for _, command := range commands {
		if command.Args[0] == "eval" {
			keys = slices.Insert(keys, 0, command.Args[2:4]...) // The log has the latest first.
		}
	}
	if want := []string{"1", redisconn.DefaultPrefix + "doctor", "1", redisconn.DefaultPrefix + "_limiters"}; !slices.Equal(keys, want) {
		t.Errorf("the scripts named %q, want %q", keys, want)
	}
}

func TestEachMasterOfAClusterIsChecked(t *testing.T) {
	t.Parallel()
	nodes := testenv.StartRedisCluster(t)
	testenv.Must(t, nodes[2].Client.ConfigSet(t.Context(), "maxmemory-policy", "allkeys-lru").Err())
	findings := Redis(t.Context(), redisconn.Config{URL: nodes[0].URL, Mode: redisconn.Cluster}, redisconn.DefaultPrefix)
	expect(t, findings, Failure, "on "+nodes[2].Address+": maxmemory-policy")
	expect(t, findings, Warning, "cluster-require-full-coverage no")
	expect(t, findings, OK, "every slot")
	for _, node := range nodes {
		expect(t, checkSingle(t, node.URL), Failure, "--redis-mode cluster")
	}
}

func TestASlowAnswerIsNotAWrongClock(t *testing.T) {
	asked, answered := testenv.Epoch, testenv.Epoch.Add(4*time.Second)
	for offset, want := range map[time.Duration]Level{-2 * time.Second: Warning, 0: OK, 4 * time.Second: OK, 6 * time.Second: Warning} {
		if got := compareClock(redisClock, asked.Add(offset), asked, answered, ""); got.Level != want {
			t.Errorf("at %v: %q", offset, got)
		}
	}
}
