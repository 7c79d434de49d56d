package promises

import (
	"testing"

	"github.com/weir/weir/internal/testenv"
)

func TestTheDoctorFindsNoFailureInADeploymentOfTheRelease(t *testing.T) {
	released, current := builds(t)
	d := deploy(t, released, "extends: platform")
	doctors := map[string]*testenv.Process{}
	for _, role := range roles {
		args := []string{"doctor", "--roles", role, "--policy", d.policy, "--redis", "redis://weir:" + password + "@" + d.redis.Address}
		doctors[role] = testenv.Start(t, current.program, append(args, d.access(role)...)...)
	}
	for role, doctor := range doctors {
		if code := doctor.Wait(); code != 0 {
			t.Errorf("for %s, the doctor ended with %d", role, code)
		}
	}
	if denied := d.redis.Client.ACLLog(t.Context(), 10).Val(); len(denied) > 0 {
		t.Errorf("the doctor sent %s, which the release's Redis ACL denies", denied[0].Object)
	}
}
